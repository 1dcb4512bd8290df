import pytest
from IPython.core.error import UsageError

from stencil_nb.magics.arguments import parse_arguments


def test_every_option_is_read():
    line = (
        "-t 'numpy' --threads=2 --strict --check --fast-math --live u v --show ir --live w -o out -q  # note"
    )
    assert vars(parse_arguments(line)) == {
        "target": "numpy",
        "threads": 2,
        "strict": True,
        "check": True,
        "fast_math": True,
        "live": ["u", "v", "w"],
        "show": "ir",
        "output": "out",
        "quiet": True,
        "panel": False,
        "schedule": [],
        **dict.fromkeys(["axes", "cmap", "arrows", "slider", "pace", "compare", "sweep"]),
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--traget numba", "unknown option --traget. Did you mean --target?"),
        ("--bogus", "unknown option --bogus. See %%stencil? for help."),
        ("--slider c=1:0", "needs a lower and a higher end"),
        ("--slider c=low:1", "is not of the form nu=0.01:0.2"),
        ("--slider c=0:1:log", "reaches zero, which a logarithmic range cannot"),
        ("--slider c=0:1:0.1", "A slider takes no step"),
        ("--live u --axes x=0:2 x[m]=0:1", "names x twice"),
        ("--live u --axes 0:1", "is not of the form x=0:2"),
        ("--live u --axes x=0:1:m", "is not of the form x=0:2"),
        ("--live u --axes x=2", "is not of the form x=0:2"),
        ("--live u --axes x=1:1", "needs two different ends"),
        ("--live u --cmap virdis", "Did you mean viridis?"),
        ("--live u --cmap jet", "the maps are auto, viridis"),
        ("--live u --cmap gray magma", "more colour maps than there are fields"),
        ("--live u --colormap gray", "Did you mean --cmap?"),
        ("--live u --arrows u", "takes two components"),
        ("--arrows u v", "--arrows needs a field to plot"),
        ("--pace 0", "is not a whole number from 1"),
        ("--pace 2.5", "is not a whole number from 1"),
        ("--pace 4 --check", "--panel does not go with --check"),
        ("--panel --compare", "--panel does not go with --compare"),
        ("--compare nunba", "Did you mean 'numba'?"),
        ("--fast_math", "Did you mean --fast-math?"),
        ("--thread=2", "Did you mean --threads?"),
        ("-threads 2", "Did you mean --threads?"),
        ("--quiet", "Did you mean -q?"),
        ("strict", "Did you mean --strict?"),
        ("numba", "Did you mean -t numba?"),
        ("-t nunba", "Did you mean 'numba'?"),
        ("-t jax:tpu", "target 'jax:tpu' is not available"),
        ("--show stablehlo:arm", "unknown platform 'arm'"),
        ("--schedule depth=8 tiles=4", "unknown schedule setting 'tiles'"),
        ("--threads 0", "threads must be a whole number"),
        ("--threads many", "invalid int value: 'many'"),
        ("--live", "expected at least one argument"),
        ("--live u,v", "separate names with spaces"),
        ("-o class", "'class' is not a variable name"),
        ("-o 'report", "no closing quotation"),
    ],
)
def test_a_bad_line_is_a_usage_error_and_nothing_runs(shell, line, message):
    error = shell.run_cell(f"%%stencil {line}\nran = True").error_in_exec
    assert isinstance(error, UsageError)
    assert message in str(error)
    assert "ran" not in shell.user_ns
