"""The exported files as a C programmer uses them, against the stand-in driver."""

import shlex
from pathlib import Path

import pytest

import flashgen as package
from tests.export.exported import STRICT, assert_example_gives_pythons_bits, run
from tests.standin import environment_for_c

pytestmark = pytest.mark.usefixtures("passing_check")

SIZES = "--batch 2 --heads 2 --kv-heads 1 --head-dim 16"
MMA = "--set family=mma,block_m=32,block_n=32"
WGMMA = "--set family=wgmma,block_m=64,block_n=64"
TCGEN05 = "--set family=tcgen05"
FEATURES = "--window 20:3 --softcap 5 --alibi --sinks"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = {
    "mma": ("a100", f"--seqlen 40 --seqlen-k 50 --causal {MMA}"),
    "wgmma": ("h100", f"--seqlen 70 --dtype bf16 --mask bool {WGMMA}"),
    "mma backward": ("a100", f"--backward --seqlen 40 --causal --sinks {MMA},splits=2"),
    "wgmma backward": ("h100", f"--backward --seqlen 20 --seqlen-k 70 {WGMMA}"),
    "decoding": ("a100", f"--kvcache --seqlen 2 --seqlen-k 96 --page-size 8 --causal {MMA},splits=3"),
    "tcgen05": ("b200", f"--seqlen 70 --dtype bf16 --causal {TCGEN05},block_m=128,block_n=32"),
    "tcgen05 pair": slow("b300", f"--seqlen 270 {TCGEN05},block_m=256,cluster=2"),
    "tcgen05 backward": slow("b300", f"--backward --seqlen 20 --seqlen-k 140 --causal {TCGEN05}"),
    "tcgen05 pages": slow("b200", f"--varlen --page-size 8 --seqlen 3 --seqlen-k 320 {TCGEN05},pack_gqa=true,splits=4"),
    "tcgen05 fp8": slow("b200", f"--seqlen 70 --dtype fp8 {FEATURES} {TCGEN05}"),
    "shared": slow("a100", f"--kvcache --seqlen-k 96 --page-size 8 --value-dim 8 --shared-kv --out-dtype fp32 {MMA}"),
    "balanced": slow("h100", f"--varlen --page-size 8 --seqlen 3 --seqlen-k 320 {WGMMA},pack_gqa=true,splits=4"),
    "fp8 cache": slow("h100", f"--kvcache --seqlen-k 96 --kv-dtype fp8 --batch-invariant {MMA},splits=2"),
    "every feature": slow("h100", f"--seqlen 70 --top-left --mask bias {FEATURES} {WGMMA}"),
    "every feature backward": slow("a100", f"--backward --seqlen 40 --mask bias {FEATURES} {MMA}"),
    "fp8": slow("h100", f"--seqlen 70 --dtype fp8 --causal {WGMMA}"),
    "fp8 over pages": slow("l40s", f"--varlen --page-size 4 --seqlen 20 --seqlen-k 40 --dtype fp8 {MMA}"),
    "varlen": slow("h100", f"--varlen --seqlen 50 {FEATURES} {WGMMA}"),
    "varlen backward": slow("h100", f"--backward --varlen --seqlen 50 --causal {WGMMA},splits=2"),
    "contiguous cache": slow("t4", f"--kvcache --seqlen-k 70 {FEATURES} {MMA},splits=2"),
    "fp32": slow("t4", "--seqlen 20 --dtype fp32 --value-dim 5"),
    "fp32 backward": slow("t4", "--backward --seqlen 20 --dtype fp32"),
}


def export(flashgen, name, case):
    gpu, options = getattr(CASES[case], "values", CASES[case])
    about = flashgen(f"export --name {name} -o out --json --device emu:{gpu} {SIZES} {options}").json
    return gpu, package.load(package.Problem(**about["problem"]), device=f"emu:{gpu}", config=about["config"])


@pytest.mark.parametrize("case", [pytest.param(name, marks=getattr(case, "marks", ())) for name, case in CASES.items()])
def test_the_example_gives_the_bits_of_the_python_call(flashgen, case):
    gpu, kernel = export(flashgen, "my_attn", case)
    assert_example_gives_pythons_bits(kernel, Path("out").resolve(), "my_attn", environment_for_c(gpu=gpu))


def test_cmake_builds_two_exports_into_one_cpp_program(flashgen):
    export(flashgen, "forward", "mma")
    export(flashgen, "decode", "decoding")
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(user CXX)\nadd_subdirectory(out)\n"
        "add_executable(user user.cpp)\ntarget_link_libraries(user PRIVATE forward decode)\n"
    )
    Path("user.cpp").write_text(
        """
        #include <stdio.h>
        #include "decode.h"
        #include "forward.h"
        int main() {
          forward_kernel *first;
          decode_kernel *second;
          decode_args args = decode_defaults();
          size_t bytes = 0;
          if (forward_load(&first, 0, nullptr)) return puts(forward_last_error()), 0;
          if (decode_load(&second, 1, nullptr) || decode_set_contiguous(&args)) return 1;
          if (decode_workspace_bytes(second, &args, &bytes)) return 1;
          printf("%d %s\\n", bytes > 0, decode_run(second, &args, nullptr) ? decode_last_error() : "");
        }
        """
    )
    flags = shlex.join(STRICT)
    run("cmake", "-S", ".", "-B", "build", f"-DCMAKE_C_FLAGS={flags} -O2", f"-DCMAKE_CXX_FLAGS={flags}")
    run("cmake", "--build", "build")
    assert run("build/user", env=environment_for_c()) == "1 q is NULL\n"
    assert "checksum" in run("build/out/decode_example", env=environment_for_c())
    assert run("build/user", env=environment_for_c(driver=None)).startswith("libcuda.so.1 was not found: install")
    assert run("build/user", env=environment_for_c(driver=(11, 8))).startswith("cuGetProcAddress_v2 was not found")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_source_builds_with_the_headers_nvcc_command(flashgen, case):
    _, kernel = export(flashgen, "my_attn", case)
    command = shlex.split(Path("out/my_attn.h").read_text().partition("that you built: ")[2].partition("\n")[0])
    run(*command, "-o", "built.cubin", "-Werror=all-warnings", cwd="out")
    entry = b"attention_backward" if kernel.problem.backward else b"attention_forward"
    assert entry in Path("out/built.cubin").read_bytes()
