from typer.testing import CliRunner

from ferrule import cli

PROGRAM = """
import multiprocessing, torch, ferrule

def work():
    x = torch.arange(3.0)
    with ferrule.enable([], device="cpu") as probe:
        print((x * x + x).neg().tolist(), end=" ")
    print(sorted(probe.summary()), flush=True)

if __name__ == "__main__":
    work()
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
    raise SystemExit(3)
"""


def test_a_program_and_its_children_are_routed_and_the_summary_comes_last(run_python):
    options = "--ops-device", "cpu", "--ops-include", "add, mul,neg", "--ops-exclude", "add"
    done = run_python(PROGRAM, via=("-m", "ferrule", "run", *options), check=False)
    assert (done.returncode, done.stdout) == (3, "[-0.0, -2.0, -6.0] ['mul', 'neg']\n" * 2), done.stderr
    assert [line.split() for line in done.stderr.splitlines()[-2:]] == [["mul", "1", "0"], ["neg", "1", "0"]]
    assert "warning" not in done.stderr.lower()  # PyTorch warns of the first override in a process


def test_a_misspelt_name_stops_the_command():
    result = CliRunner().invoke(cli.app, ["run", "--ops-include", "mull", __file__])
    assert result.exit_code == 1 and "Did you mean 'mul'?" in result.output
