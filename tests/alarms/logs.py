"""Alarms as XLA words them, and the things that happen to them on the way to a reader."""

import json
import textwrap

FIELDS = ("kind", "seconds", "instruction", "module", "algorithm", "op_name")
FIELDS += ("source_file", "source_line")
PREFIX = "2025-02-03 08:15:01.400122: E external/xla/xla/service/slow_operation_alarm.cc:73] "
PREFIXES = {
    "tensorflow": PREFIX,
    "glog": "E0203 08:15:01.400122    5120 slow_operation_alarm.cc:73] ",
    "absl": "E0000 00:00:1738570501.400122    5120 slow_operation_alarm.cc:73] ",
    "cut": "E external/local_xla/xla/service/slow_operation_alarm.cc:65] ",
    "linked": (
        "2025-02-03 08:15:01.400122: E external[/xla/service/slow_operation_alarm.cc:65]"
        "(http://localhost:8888/xla/service/slow_operation_alarm.cc#line=64)] "
    ),
    "progress bar": "fit_2:  20%|██        | 1/5 [00:31<02:04, 31.0s/it]" + PREFIX,
    "elixir": "08:15:01.400 [error] ",
    "none": "",
}
STARS = "*" * 32
FILE_A_BUG = "run with envvar XLA_FLAGS=--xla_dump_to=/tmp/foo and attach the results."
CONV_HLO = (
    "%cudnn-conv.7 = (f32[8,64,30,30]{3,2,1,0}, u8[0]{0}) custom-call(f32[8,16,64,64]{3,2,1,0} "
    "%x.1, f32[64,16,5,5]{3,2,1,0} %w.2), window={size=5x5 stride=2x2}, "
    'dim_labels=bf01_oi01->bf01, custom_call_target="__cudnn$convForward", '
    'metadata={op_name="jit(net)/conv" source_file="/srv/net/layers.py" source_line=41}, '
    'backend_config={"operation_queue_id":"0","wait_on_operation_queues":[]}'
)
FOLD_HLO = (
    "%reduce.9 = f32[4096]{0} reduce(f32[4096,512]{1,0} %constant.1, f32[] %constant.2), "
    'dimensions={1}, to_apply=%region_0.4, metadata={op_name="jit(step)/reduce_sum[axes=(1,)]" '
    'source_file="/srv/net/loss.py" source_line=80}'
)


def conv(hlo=CONV_HLO, algorithm="eng12{k2=1,k5=-3}"):
    return f"Trying algorithm {algorithm} for conv {hlo} is taking a while..."


def fold(hlo=FOLD_HLO, threshold="1s"):
    return (
        f"Constant folding an instruction is taking > {threshold}:\n\n  {hlo}\n\n"
        "This isn't necessarily a bug; constant-folding is inherently a trade-off.\n\n"
        f"If you'd like to file a bug, {FILE_A_BUG}"
    )


def banner(before="[Compiling module jit_step for GPU] ", after=""):
    question = f"Very slow compile? If you want to file a bug, {FILE_A_BUG}"
    return f"\n{STARS}\n{before}{question}\n{after}{STARS}"


def start(body, prefix=PREFIX):
    return f"{prefix}{body}\n"


def completion(body, took, prefix=PREFIX):
    return f"{prefix.replace('5120', '5087')}The operation took {took}\n{body}\n"


def pair(body, took, prefix=PREFIX):
    return start(body, prefix) + "step 7 loss 2.31\n" + completion(body, took, prefix)


def expect(kind, seconds=None, **fields):
    return dict.fromkeys(FIELDS) | {"kind": kind, "seconds": seconds} | fields


def fields(alarms):
    return [{name: getattr(alarm, name) for name in FIELDS} for alarm in alarms]


CONV = {
    "instruction": "cudnn-conv.7",
    "algorithm": "eng12{k2=1,k5=-3}",
    "op_name": "jit(net)/conv",
    "source_file": "/srv/net/layers.py",
    "source_line": 41,
}
FOLD = {
    "instruction": "reduce.9",
    "op_name": "jit(step)/reduce_sum[axes=(1,)]",
    "source_file": "/srv/net/loss.py",
    "source_line": 80,
}
EVERY_KIND = [
    expect("conv_autotune", 1.750321, **CONV),
    expect("constant_folding", 6.5, **FOLD),
    expect("slow_compile", 132.85, module="jit_step"),
    expect("other", 7.25),
]


def every_kind(prefix=PREFIX):
    return (
        pair(conv(), "1.750321s", prefix)
        + pair(fold(), "6.5s", prefix)
        + pair(banner(), "2m12.85s", prefix)
        + pair("Argument initialization is slow. Consider changing a flag.", "7.25s", prefix)
    )


def _docker(n, line):
    record = {"log": line + "\n", "stream": "stderr", "time": f"2025-02-03T08:15:{n % 60:02}Z"}
    return json.dumps(record, separators=(",", ":")).replace(">", "\\u003e")


WRAPPERS = {
    "srun": lambda n, line: f" 3: {line}",
    "mpirun": lambda n, line: f"[1,3]<stderr>:{line}",
    "ray": lambda n, line: f"\x1b[36m(Trainer pid=4411, ip=10.0.0.7)\x1b[0m {line}",
    "torchrun": lambda n, line: f"[default3]:{line}",
    "pdsh": lambda n, line: f"node-03: {line}",
    "compose": lambda n, line: f"trainer-3  | {line}",
    "kubectl": lambda n, line: f"[pod/train-3/main] {line}",
    "cri": lambda n, line: f"2025-02-03T08:15:{n % 60:02}.{n * 7919:09}Z stderr F {line}",
    "ci": lambda n, line: f"2025-02-03T08:15:{n % 60:02}.{n * 31:07}Z {line}",
    "jenkins": lambda n, line: f"[2025-02-03T08:15:{n % 60:02}.{n:03}Z] {line}",
    "syslog": lambda n, line: f"Feb  3 08:15:{n % 60:02} box python[4411]: {line}",
    "docker": _docker,
    "json": lambda n, line: json.dumps({"level": "info", "message": line, "rank": 3, "n": n}),
    "logging": lambda n, line: f"2025-02-03 08:15:{n % 60:02},{n:03} - runner - INFO - {line}",
    "basicConfig": lambda n, line: f"INFO:container:{line}",
    "absl": lambda n, line: f"I0203 08:15:{n % 60:02}.{n:06} 1400 launch.py:255] {line.strip()}",
    "airflow": lambda n, line: f"[2025-02-03 08:15:01,{n:03}] {{pod.py:9}} INFO - {line.encode()}",
    "logfmt": lambda n, line: f"ts=08:15:{n % 60:02} level=info msg={json.dumps(line)}",
    "epoch": lambda n, line: f"[{1738570501 + n}] {line}",
    "elapsed": lambda n, line: f"[+{n * 13}ms] {line}",
    "mpirun's time": lambda n, line: f"Mon Feb  3 08:15:{n % 60:02} 2025[1,3]<stderr>:{line}",
    "ray pasted": lambda n, line: f"[2m[36m(Trainer pid=4411)[0m {line}",
    "quote": lambda n, line: f"> {line}".rstrip(),
    "unknown": lambda n, line: f"{n * 0.7:.1f}s {n} {line}",
}


def wrapped(text, *wrappers):
    """Put each line in the named wrappers, the innermost first."""
    for name in wrappers:
        text = "".join(WRAPPERS[name](*each) + "\n" for each in enumerate(text.splitlines()))
    return text


def hard_wrap(text, width):
    lines = text.splitlines()
    return "".join(f"{s[i : i + width]}\n" for s in lines for i in range(0, len(s) or 1, width))


def word_wrap(text, width):
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def noise(size):
    line = "2025-02-03 08:15:01,001 INFO step 1200 loss 2.3125 lr 3e-4\n"
    return line * (size // len(line))
