"""The exported object, linked and run: here, on ARM under qemu, and as WebAssembly under node."""

import platform
import subprocess

import jax
import numpy as np
import pytest
from compiled_models import HOST, assert_matches, compiled_with_params, draw
from optional import require_program
from support import CAUSAL, WIDTH, each

import jaxrnn as rnn

# It reads all steps, and runs them twice: one by one, and after a reset in one call.
PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"
#include "net.h"
enum { T = 12 };
static struct { float state[NET_STATE_SIZE], canary[64]; } __attribute__((aligned(64))) memory;
static X xs[T * NET_INPUT_SIZE];
static Y ys[2 * T * NET_OUTPUT_SIZE];
int main(void) {
    if (fread(xs, sizeof xs, 1, stdin) != 1) return 1;
    memset(&memory, 255, sizeof memory);
    net_reset(memory.state);
    net_run(memory.state, NULL, NULL, 0);
    for (int t = 0; t < T; t++)
        net_run(memory.state, xs + t * NET_INPUT_SIZE, ys + t * NET_OUTPUT_SIZE, 1);
    net_reset(memory.state);
    net_run(memory.state, xs, ys + T * NET_OUTPUT_SIZE, T);
    fwrite(ys, sizeof ys, 1, stdout);
    for (int i = 0; i < 256; i++)
        if (((unsigned char *)memory.canary)[i] != 255) return 2;
    return 0;
}
"""
SCRIPT = """
const fs = require("fs"), input = fs.readFileSync(0), count = Number(process.argv[2]);
const wasm = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync("net.wasm"))).exports;
const state = wasm.memory.grow(16) * 65536, xs = state + 2 ** 19, ys = xs + 2 ** 18;
new Uint8Array(wasm.memory.buffer).set(input, xs);
wasm.net_reset(state);
wasm.net_run(state, xs, ys, 12);
fs.writeSync(1, new Uint8Array(wasm.memory.buffer, ys, 4 * count));
"""
# qemu runs a Cortex-M's code as a Linux process, so this needs no board and no start-up files.
BARE = r"""
#include "net.h"
static _Alignas(64) float state[NET_STATE_SIZE];
static float xs[12 * NET_INPUT_SIZE], ys[12 * NET_OUTPUT_SIZE];
static void system_call(long number, long a, void *b, long c) {
    register long r0 __asm__("r0") = a, r1 __asm__("r1") = (long)b, r2 __asm__("r2") = c;
    register long r7 __asm__("r7") = number;
    __asm__ volatile("svc 0" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r7) : "memory");
}
void _start(void) {
    system_call(3, 0, xs, sizeof xs);
    net_reset(state);
    net_run(state, xs, ys, 12);
    system_call(4, 1, ys, sizeof ys);
    system_call(1, 0, 0, 0);
}
"""
XS = draw(12, WIDTH)
MIXED = rnn.Stack(
    [rnn.Conv1D(50, 3, activation="relu"), rnn.LSTM(50), rnn.LayerNorm(), rnn.GRU(7), rnn.Dense(2)]
)


def call(folder, program, *arguments, given=b""):
    command = [require_program(program), *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, input=given, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def from_c(folder, xs, y_dtype="f4", compiler=("gcc", "-std=c99"), runner=("env",)):
    (folder / "main.c").write_text(PROGRAM)
    names = {"f": "float", "i": "int32_t"}
    types = f"-DX={names[xs.dtype.kind]}", f"-DY={names[y_dtype[0]]}"
    strict = "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"
    call(folder, *compiler, *types, *strict, "main.c", "net.o", "-lm", "-o", "main")
    output = call(folder, *runner, "./main", given=xs.tobytes())
    stepped, whole = np.frombuffer(output, y_dtype).reshape(2, 12, -1)
    np.testing.assert_array_equal(stepped, whole)
    return whole


@each("model", CAUSAL, quick=["stack"])
def test_c_gives_what_apply_gives(model, tmp_path):
    compiled, params = compiled_with_params(model, XS)
    compiled.export(tmp_path, "net")
    assert_matches(from_c(tmp_path, XS), rnn.apply(model, params, XS)[1])
    needed = set(call(tmp_path, "nm", "-u", "-j", "net.o").decode().split())
    assert needed <= {"memset", "memcpy", "_GLOBAL_OFFSET_TABLE_"}


def test_cpp_takes_ids_and_a_bad_one_gives_nan(tmp_path):
    model = rnn.Stack([rnn.Embedding(5, 3), rnn.Dense(2)])
    ids = np.int32([0, 4, 5, -1, 2**31 - 1, -(2**31), 1, 2, 3, 10**6, 0, 0])
    compiled, _ = compiled_with_params(model, ids[:2].astype("u1"))
    compiled.export(tmp_path / "new/folder", "net")
    ys, is_good = from_c(tmp_path / "new/folder", ids, compiler=["g++"]), (ids >= 0) & (ids < 5)
    assert np.isnan(ys[~is_good]).all()
    assert_matches(ys[is_good], compiled.apply(ids[is_good])[1])


def test_several_arrays_follow_each_other_and_their_names_stay_text(tmp_path):
    name = "*/ #error \\\n é ??/"
    nodes = {"e": (rnn.Embedding(5, 3), "ids"), "h": (rnn.graph.Add(), "e", name)}
    nodes |= {"best": (rnn.graph.Function(jax.numpy.argmax), "h")}
    inputs = {name: XS, "ids": np.arange(12) % 5}
    compiled, _ = compiled_with_params(rnn.Graph(nodes, output=("h", "best")), inputs)
    compiled.export(tmp_path, "net")
    assert "x['ids']: shape (), from 3" in (tmp_path / "net.h").read_text()
    flat = np.column_stack([XS, inputs["ids"]]).astype("f4")
    flat[-1, -1] = 1.5
    ys = from_c(tmp_path, flat)
    assert_matches(ys[:-1], np.column_stack(compiled.apply(inputs)[1]).astype("f4")[:-1])
    assert np.isnan(ys[-1, :3]).all()


@pytest.fixture(scope="module", params=[None, "int8"])
def mixed(request):
    """The compiled model, its outputs, and how closely another machine must match them."""
    compiled, _ = compiled_with_params(MIXED, XS, 0.4, weights=request.param)
    return compiled, compiled.apply(XS)[1], 2e-5 if request.param is None else 0.01


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["", ":neoverse-n1"])
def test_aarch64(mixed, cpu, tmp_path):
    compiled, expected, tolerance = mixed
    compiled.export(tmp_path, "net", target=f"aarch64-linux-gnu{cpu}")
    compiler, runner = ("aarch64-linux-gnu-gcc", "-static"), ["qemu-aarch64-static"]
    assert_matches(from_c(tmp_path, XS, compiler=compiler, runner=runner), expected, tolerance)
    has_dot = b"sdot" in call(tmp_path, "aarch64-linux-gnu-objdump", "-d", "net.o")
    assert has_dot == bool(cpu and tolerance > 1e-3)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or HOST.lanes < 8, reason="it needs AVX2")
def test_an_older_x86(mixed, tmp_path):
    compiled, expected, tolerance = mixed
    compiled.export(tmp_path, "net", target="x86_64-linux-gnu:x86-64-v3")
    assert_matches(from_c(tmp_path, XS), expected, tolerance)
    assembly = call(tmp_path, "objdump", "-d", "net.o")
    assert b"%ymm" in assembly and b"%zmm" not in assembly
    assert (b"vpmaddubsw" in assembly) == (tolerance > 1e-3)


@pytest.mark.slow
def test_webassembly(mixed, tmp_path):
    compiled, expected, tolerance = mixed
    compiled.export(tmp_path, "net", target="wasm32")
    exports = "--export=net_reset", "--export=net_run"
    call(tmp_path, "wasm-ld", "--no-entry", *exports, "net.o", "-o", "net.wasm")
    (tmp_path / "main.js").write_text(SCRIPT)
    output = call(tmp_path, "node", "main.js", expected.size, given=XS.tobytes())
    assert_matches(np.frombuffer(output, "f4").reshape(12, -1), expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("thumbv7em-none-eabihf:cortex-m4", "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"),
        ("thumbv6m-none-eabi:cortex-m0", "-mcpu=cortex-m0"),
    ],
)
def test_cortex_m(mixed, target, flags, tmp_path):
    compiled, expected, tolerance = mixed
    compiled.export(tmp_path, "net", target=target)
    (tmp_path / "main.c").write_text(BARE)
    options = *flags.split(), "-mthumb", "-O2", "-fomit-frame-pointer", "-nostartfiles"
    call(tmp_path, "arm-none-eabi-gcc", *options, "main.c", "net.o", "-lm", "-o", "main")
    output = call(tmp_path, "qemu-arm-static", "-cpu", "max", "main", given=XS.tobytes())
    assert_matches(np.frombuffer(output, "f4").reshape(12, -1), expected, tolerance)


def test_a_bad_export_raises_and_writes_nothing(tmp_path):
    compiled, _ = compiled_with_params(rnn.GRU(2), XS)
    for name in "", "2net", "my-net", "../net", "net\n", "nét", 3:
        with pytest.raises(ValueError, match="name must be a C identifier"):
            compiled.export(tmp_path, name)
    for target, message in [
        ("pentium", "LLVM has no 'pentium'"),
        ("x86_64-linux-gnu:cortex-m4", "'cortex-m4' is not a recognized processor"),
        ("aarch64_be-linux-gnu", "little-endian"),
        (("wasm32",), "target must be a string"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled.export(tmp_path, "net", target=target)
    with pytest.raises(ValueError, match="runs by step, but step cannot run Reverse"):
        compiled_with_params(rnn.Reverse(rnn.GRU(2)), XS)[0].export(tmp_path, "net")
    assert list(tmp_path.iterdir()) == []
