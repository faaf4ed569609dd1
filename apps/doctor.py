"""`gnnscatter doctor`: which backends can run here, and what the others lack."""

import argparse

import gnnscatter as gs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile",
        metavar="ARCH",
        help="compile and link every GPU kernel for an architecture such as sm_90; needs no GPU",
    )


def run(args: argparse.Namespace) -> None:
    if args.compile is None:
        _list_backends()
    else:
        _compile(args.compile)


def _list_backends() -> None:
    print(f"{'backend':9}{'device':8}state")
    for backend, device, problems, note in gs.transport.diagnose():
        print(f"{backend:9}{device:8}{'cannot run' if problems else f'ready: {note}'}")
        for problem in problems:
            print(f"{'':17}- {problem}")


def _compile(arch: str) -> None:
    kernels = gs.transport.compile_kernels(arch)
    print(f"{'source':24}{'kernel':26}{'registers':>9}{'spilled bytes':>15}")
    for source, name, registers, spilled in sorted(kernels):
        print(f"{source:24}{name:26}{registers:9}{spilled:15}")
    print(f"{len(kernels)} kernels compiled and linked for {arch}")
