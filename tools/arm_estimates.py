"""Estimates the Arm kernels' speed with no Arm CPU, and prints the table of docs/arm.md.

qemu traces the instructions that the real 4-bit product executes for one block of weights, and
llvm-mca schedules that trace on its model of a core.
"""

import argparse
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "native" / "kernels"
SETS = {"dotprod": "armv8.2-a+dotprod", "i8mm": "armv8.2-a+dotprod+i8mm"}
ROWS = (1, 4, 8, 16)
BLOCK_BYTES = 576  # 32 channels by 32 inputs at 4 bits, and their scales
PASS_BYTES = 963e6  # SmolLM2-1.7B at 4 bits
ACCEPTANCE = 0.7  # the assumed chance that a guess is right, given that those before it were
ITERATIONS = 20

DRIVER = """
#include <cstdlib>
#include "kernels.h"
namespace edgespec { extern const Kernels SET; }
uint8_t panel[4 * 576];
edgespec::ActivationBlock input[4 * 16];
float out[16 * 32];
int main(int, char** arguments) {
  edgespec::SET.multiply({panel, edgespec::kQ4_0, 4, std::atoi(arguments[1]), input, nullptr, out});
}
"""


@dataclass(frozen=True)
class Phone:
    core: str
    model: str  # llvm-mca's name
    kernels: str
    cycles_per_second: float  # of all the cores in use
    bytes_per_second: float


PHONES = (
    # LLVM schedules "cortex-a76" as a Cortex-A57. Neoverse N1 is the A76's server twin.
    Phone("Cortex-A76", "neoverse-n1", "dotprod", 4 * 2.4e9, 15e9),
    Phone("Cortex-A710", "cortex-a710", "dotprod", 4 * 2.8e9, 35e9),
    Phone("Cortex-A710", "cortex-a710", "i8mm", 4 * 2.8e9, 35e9),
)


def run(*command: str | Path, text: str | None = None) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def build_driver(kernels: str, folder: Path) -> Path:
    program = folder / kernels
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-static"]
    flags += [f"-march={SETS[kernels]}", f"-DSET=k{kernels.capitalize()}", f"-I{KERNELS}"]
    sources = [KERNELS / f"{kernels}.cpp", "-x", "c++", "-"]
    run("aarch64-linux-gnu-g++", *flags, "-o", program, *sources, text=DRIVER)
    return program


def disassemble(program: Path) -> dict[int, str]:
    listing = run("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", program)
    # llvm-mca follows no branches, so any target will do.
    listing = re.sub(r"\b[0-9a-f]+ <.*", "start", listing)
    return {int(at, 16): text for at, text in re.findall(r"^ +(\w+):\t(.*)", listing, re.MULTILINE)}


def trace_block(program: Path, code: dict[int, str], rows: int) -> list[str]:
    """The instructions from one block's last prefetch to the next block's."""
    log = program.with_suffix(".log")
    step = "-one-insn-per-tb" if "-one-insn" in run("qemu-aarch64", "-h") else "-singlestep"
    run("qemu-aarch64", "-cpu", "max", step, "-d", "exec,nochain", "-D", log, program, str(rows))
    addresses = [int(at, 16) for at in re.findall(r"\[\w+/(\w+)/", log.read_text())]
    mark = next(at for at in reversed(addresses) if code[at].startswith("prfm\tpldl2"))
    visits = [i for i, at in enumerate(addresses) if at == mark]
    return [code[at] for at in addresses[visits[-2] : visits[-1]]]


def count_cycles(mca: str, model: str, trace: list[str]) -> float:
    options = ["-mtriple=aarch64", f"-mcpu={model}", f"-iterations={ITERATIONS}"]
    report = run(
        mca, *options, "-all-views=false", "-summary-view", text="\n".join(["start:", *trace])
    )
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def pass_seconds(phone: Phone, cycles: float) -> float:
    """Reading and computing are taken to overlap in full."""
    computing = PASS_BYTES / BLOCK_BYTES * cycles / phone.cycles_per_second
    return max(computing, PASS_BYTES / phone.bytes_per_second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="llvm-mca, version 17 or later")
    mca = parser.parse_args().mca
    traces = {}
    with tempfile.TemporaryDirectory() as folder:
        for kernels in SETS:
            program = build_driver(kernels, Path(folder))
            code = disassemble(program)
            traces |= {(kernels, rows): trace_block(program, code, rows) for rows in ROWS}

    print(
        "| Core | Set | Rows | Instructions a weight byte | Cycles a block "
        "| Pass, ms | Cost against one row | Speed-up |"
    )
    print("|---" * 8 + "|")
    for phone in PHONES:
        cycles = {
            rows: count_cycles(mca, phone.model, traces[phone.kernels, rows]) for rows in ROWS
        }
        for rows in ROWS:
            seconds = pass_seconds(phone, cycles[rows])
            cost = seconds / pass_seconds(phone, cycles[1])
            tokens = sum(ACCEPTANCE**depth for depth in range(rows))
            print(
                f"| {phone.core} | `{phone.kernels}` | {rows} "
                f"| {len(traces[phone.kernels, rows]) / BLOCK_BYTES:.2f} | {cycles[rows]:.0f} "
                f"| {seconds * 1000:.0f} | {cost:.2f} | {tokens / cost:.2f}x |"
            )


if __name__ == "__main__":
    main()
