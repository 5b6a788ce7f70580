"""The released flags and Python parameters of every command, which must keep working.

Both are generated from the field names of the option classes, so these tests fail if a field is renamed or removed.
The table is written out for that reason. Add new options to it when they are released.
"""

import inspect

import pytest
from typer.main import get_command

import vwlda
from vwlda.cli.app import app

# For each command: its API function with the positional parameters, its keyword-only parameters, and its command-line
# arguments followed by its flags.
RELEASED_INTERFACE = {
    "run": (
        "run images output",
        "all alpha bands beta burn_in chains collapsed descriptors device groups image_column iterations jobs "
        "label_column labels like max_side method model names no_labels objects orientation parts scheduler seed "
        "split_column start store_descriptors stretch strict test_fraction thin tiles vectors weights window words",
        "IMAGES --all --alpha --bands --beta --burn-in --chains --collapsed --descriptor --device --groups "
        "--image-column --iterations --jobs --label-column --labels --like --max-side --method --model --names "
        "--no-labels --no-store-descriptors --objects --orientation --output --parts --scheduler --seed "
        "--split-column --start --store-descriptors --stretch --strict --test-fraction --thin --tiles --vectors "
        "--weights --window --words -j -o",
    ),
    "extract": (
        "extract images output",
        "bands descriptors device image_column jobs label_column labels max_side no_labels orientation scheduler "
        "seed split_column store_descriptors stretch strict test_fraction vectors weights window",
        "IMAGES --bands --descriptor --device --image-column --jobs --label-column --labels --max-side --no-labels "
        "--no-store-descriptors --orientation --output --scheduler --seed --split-column --store-descriptors "
        "--stretch --strict --test-fraction --vectors --weights --window -j -o",
    ),
    "codebook": (
        "learn_codebook features output",
        "device jobs seed words",
        "FEATURES --device --jobs --output --seed --words -j -o",
    ),
    "words": (
        "words features codebook output",
        "device jobs scheduler",
        "FEATURES --codebook --device --jobs --output --scheduler -j -o",
    ),
    "fit": (
        "fit input output",
        "all alpha beta burn_in chains codebook collapsed device iterations jobs like method model objects parts "
        "scheduler seed start thin tiles words",
        "INPUT --all --alpha --beta --burn-in --chains --codebook --collapsed --device --iterations --jobs --like "
        "--method --model --objects --output --parts --scheduler --seed --start --thin --tiles --words -j -o",
    ),
    "classify": (
        "classify model input output",
        "device image_column images jobs label_column labels maps metrics no_labels scheduler split_column strict",
        "MODEL INPUT --device --image-column --images --jobs --label-column --labels --maps --metrics --no-labels "
        "--output --scheduler --split-column --strict -j -o",
    ),
    "infer": (
        "infer model input output",
        "areas device images jobs maps names objects scheduler strict tokens",
        "MODEL INPUT --areas --device --images --jobs --maps --names --objects --output --scheduler --strict "
        "--tokens -j -o",
    ),
    "report": (
        "write_report model input output",
        "device groups images jobs names objects seed",
        "MODEL INPUT --device --groups --images --jobs --names --objects --output --seed -j -o",
    ),
    "similar": (
        "similar model input output",
        "among by device image_column jobs label_column labels no_labels part scheduler split_column strict to top",
        "MODEL INPUT --among --by --device --image-column --jobs --json --label-column --labels --no-labels --output "
        "--part --scheduler --split-column --strict --to --top -j -o",
    ),
    "group": (
        "group model input output",
        "device groups image_column images jobs label_column labels links no_labels scheduler seed split_column strict",
        "MODEL INPUT --device --groups --image-column --images --jobs --json --label-column --labels --links "
        "--no-labels --output --scheduler --seed --split-column --strict -j -o",
    ),
    "check": (
        "check model input output",
        "device image_column jobs label_column labels maps no_labels scheduler split_column strict top",
        "MODEL INPUT --device --image-column --jobs --json --label-column --labels --maps --no-labels --output "
        "--scheduler --split-column --strict --top -j -o",
    ),
    "score": (
        "score model input output",
        "device jobs seed",
        "MODEL INPUT --device --jobs --json --output --seed -j -o",
    ),
    "sample": (
        "sample model output",
        "alpha bars beta classes images length model_name objects parts seed words",
        "MODEL --alpha --bars --beta --classes --images --length --model --objects --output --parts --seed --words -o",
    ),
    "tune": (
        "tune input",
        "device jobs parts plot seed words",
        "INPUT --device --jobs --json --parts --plot --seed --words -j -o",
    ),
    "evaluate": (
        "evaluate images",
        "alpha bands beta burn_in chains collapsed descriptors device image_column iterations jobs label_column "
        "labels max_side method models no_labels objects orientation parts repeats seed split_column start "
        "store_descriptors stretch strict thin tiles train_per_class vectors weights window words",
        "IMAGES --alpha --bands --beta --burn-in --chains --collapsed --descriptor --device --image-column "
        "--iterations --jobs --json --label-column --labels --max-side --method --model --no-labels "
        "--no-store-descriptors --objects --orientation --parts --repeats --seed --split-column --start "
        "--store-descriptors --stretch --strict --thin --tiles --train-per-class --vectors --weights --window "
        "--words -j",
    ),
    "export": ("export words output", "jobs", "WORDS --jobs --output -j -o"),
    "info": ("info file", "", "FILE --json"),
}
TYPER_COMMANDS = get_command(app).commands


@pytest.mark.parametrize("name", RELEASED_INTERFACE)
def test_function_accepts_released_parameters(name):
    function_name, *expected_positional = RELEASED_INTERFACE[name][0].split()
    parameters = inspect.signature(getattr(vwlda, function_name)).parameters
    positional = [key for key, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert positional == expected_positional
    assert set(RELEASED_INTERFACE[name][1].split()) <= set(parameters)


@pytest.mark.parametrize("name", RELEASED_INTERFACE)
def test_command_accepts_released_arguments_and_flags(name):
    released = RELEASED_INTERFACE[name][2].split()
    parameters = TYPER_COMMANDS[name].params
    arguments = [parameter.metavar for parameter in parameters if parameter.param_type_name == "argument"]
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    assert arguments == [token for token in released if token.isupper()]
    assert {token for token in released if token.startswith("-")} <= flags
