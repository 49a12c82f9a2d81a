"""Small notebooks for tests."""

import nbformat

CLAIM = (
    "import perflab\n"
    "perflab.claim('c', 'It holds.', {holds}, perflab.suite.measured('n', {value}, device='CPU'))"
)


def write_notebook(path, *sources, parameters="n = 1"):
    cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})]
    cells += [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return str(path)
