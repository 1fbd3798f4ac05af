"""The C++ core builds with the compilers of the other platforms."""


def test_clang_gives_the_same_bits(build, check, host):
    assert check(build("clang++")) == host


def test_mingw_builds_a_windows_program(build):
    program = build("x86_64-w64-mingw32-g++-posix", "-DCMAKE_SYSTEM_NAME=Windows")
    assert program.with_suffix(".exe").read_bytes().startswith(b"MZ")
