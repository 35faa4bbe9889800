import pytest

from harness.config.secrets import hidden_values_in, without_secrets

TOKEN = "hf_Zq81LmXv02TbRw7cKd"


@pytest.mark.parametrize(
    "words",
    [f"--hub-token {TOKEN}", f"--hub_token={TOKEN}", f"wandb.api_key='{TOKEN}'", "--db-password swordfish"],
)
@pytest.mark.parametrize("form", [str, str.split])
def test_a_credential_among_a_commands_options_is_hidden_and_cannot_be_run_so(words, form):
    config = {"entrypoint": form(f"python train.py {words} --lr 1")}
    shown = without_secrets(config)
    assert shown["entrypoint"] == form(
        f"python train.py {words} --lr 1".replace(TOKEN, "*" * 8).replace("swordfish", "*" * 8)
    )
    assert (hidden_values_in(config), len(hidden_values_in(shown))) == ([], 1)


@pytest.mark.parametrize(
    "words",
    [
        *("--pad-token <|endoftext|>", "--metric-key eval_top1_accuracy", "--key classification"),
        *("--hub-token $HF_TOKEN", "--password {{password}}", "--secret --overwrite", "--key /keys/account1234567"),
        "key resnet50imagenet",
    ],
)
def test_other_values_stay(words):
    assert without_secrets({"entrypoint": f"python train.py {words}"})["entrypoint"].endswith(words)


def test_a_credential_among_a_trials_settings_is_hidden_and_cannot_be_run_so():
    def config(token):
        data = {"store": {"api_key": token, "train_key": "sets/imagenet2012train"}, "pad_token": "<|endoftext|>"}
        return {"entrypoint": "a:B", "data": data, "hyperparameters": {"hf_token": {"type": "const", "val": token}}}

    assert without_secrets(config(TOKEN)) == config("*" * 8)
    assert (hidden_values_in(config(TOKEN)), hidden_values_in(config("*" * 8))) == ([], ["api_key", "hf_token"])
