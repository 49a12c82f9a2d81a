"""What `explain` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from perflab.display import Block, Code, Displayable, Heading, Table, as_markdown, duration

# Every cause that has a rule, with what it means.
CAUSES = {
    "retrace_new_function": "each call compiles a function that JAX has not seen",
    "retrace_changing_shape": "new shapes or static values keep forcing compiles",
    "dispatch_overhead": "the time goes to launching many small programs",
    "host_transfer_in_call": "a host array is copied in on each call",
    "missing_donation": "an argument is copied whole to change a small part",
    "large_captured_constant": "a large array is compiled into the program",
    "unrolled_python_loop": "a Python loop is unrolled into the program",
    "tiny_loop_body": "a long loop does almost nothing on each trip",
    "conv_as_framing": "a convolution is used only to cut out frames",
    "large_kernel_conv": "a long window is applied directly",
    "full_sort_for_top_k": "everything is sorted to keep a few",
    "vmap_cond_to_select": "vmap makes every branch run",
    "copy_in_loop": "a loop copies its whole buffer on each trip",
    "large_intermediate": "a temporary array dwarfs the inputs and outputs",
    "host_callback_in_loop": "a loop calls back into Python",
    "dead_code_eliminated": "the compiler removed work, so timings leave it out",
}


@dataclass(frozen=True, repr=False)
class Finding(Displayable):
    """One cause, where it is, what it costs, and what to do."""

    cause: str
    evidence: str
    location: str | None  # "file.py:12"
    share: float
    share_of: Literal["run time", "compile time"]
    advice: str
    source: str = ""  # the text of that line
    hlo: str = ""  # the instructions to blame, trimmed

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [
            Heading(f"{self.cause}: {CAUSES[self.cause]} ({self.share:.0%} of the {self.share_of})")
        ]
        if self.location:
            blocks.append(Code(f"{self.location}\n{self.source}".strip()))
        blocks.append(self.evidence)
        if self.hlo:
            blocks.append(Code(self.hlo))
        return [*blocks, f"Fix: {self.advice}"]


@dataclass(frozen=True)
class Operator:
    """An XLA instruction, a torch operator or a line of Python, and its part in one call."""

    name: str
    time_s: float
    share: float
    calls: float
    location: str | None = None


@dataclass(frozen=True, repr=False)
class Explanation(Displayable):
    """The findings, most costly first, and what was and was not looked at."""

    name: str
    findings: Sequence[Finding]
    operators: Sequence[Operator]
    checked: Sequence[str]
    skipped: Mapping[str, str]  # for each cause that could not be checked, why
    notes: Sequence[str]
    first_call_s: float
    call_s: float  # the median of the later calls
    device: str
    versions: Mapping[str, str]

    @property
    def verdict(self) -> str:
        if self.findings:
            return ", then ".join(dict.fromkeys(finding.cause for finding in self.findings))
        return "no known cause found" if self.checked else "no rule applies"

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [
            Heading(f"{self.name}: {self.verdict}"),
            f"{duration(self.call_s)} a call, and {duration(self.first_call_s)} for the first, "
            f"on {self.device}.",
            *(block for finding in self.findings for block in finding._blocks()),
        ]
        if self.operators:
            blocks += [Heading("Where the time goes"), self._operator_table()]
        blocks += [f"Note: {note}" for note in self.notes]
        if self.checked:
            blocks.append(f"Checked: {', '.join(self.checked)}.")
        for reason in dict.fromkeys(self.skipped.values()):
            causes = [cause for cause, why in self.skipped.items() if why == reason]
            listed = (
                f"all {len(CAUSES)} causes" if len(causes) == len(CAUSES) else ", ".join(causes)
            )
            blocks.append(f"Not checked, because {reason}: {listed}.")
        return blocks

    def _operator_table(self) -> Table:
        located = any(each.location for each in self.operators)
        rows = [
            [each.name, duration(each.time_s), f"{each.share:.0%}", f"{each.calls:,.0f}"]
            + [each.location or ""] * located
            for each in self.operators
        ]
        return Table(["what", "time", "share", "runs"] + ["source"] * located, rows)

    def to_markdown(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return as_markdown([*self._blocks(), f"Versions: {versions}."])
