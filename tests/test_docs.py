"""The examples in the README and the docs run and are correct, and the pages reference what exists."""

import inspect
import pkgutil
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from stable_baselines3.common.logger import configure

import sb3_pg
from sb3_pg import A2C, Batch, REINFORCEBaseline, TensorSteps
from sb3_pg.algorithms.base import PolicyGradientAlgorithm
from sb3_pg.cli import main
from sb3_pg.estimators import CriticReturn, OneStepTD

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: Glob patterns of the files that each page says its examples write.
EXPECTED_OUTPUTS = {
    "export.md": ["cartpole.zip", "cartpole.onnx", "**/export/CartPole-v1.onnx"],
    "history.md": ["curves.png"],
    "theory.md": ["variance.png"],
    "zoo.md": ["logs/reinforce_baseline/CartPole-v1_1/CartPole-v1.zip", "**/variance.md"],
}


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def read_examples(page):
    """The language and the code of each Python or ``sb3-pg`` code block."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [(language, code) for language, code in blocks if language == "python" or code.startswith("sb3-pg")]


def load_extension(name, **namespace):
    """The definition of ``name`` in extending.md, without the training code around it."""
    examples = read_examples(ROOT / "docs/extending.md")
    (code,) = [code for _, code in examples if re.search(rf"(def|class) {name}\(", code)]
    assert len(code.splitlines()) < 20
    assert not re.search(r"\._[a-z]", code), "The example uses a private attribute."
    namespace |= {"np": np, "torch": torch, "Baseline": sb3_pg.Baseline}
    exec(re.search(rf"^(def|class) {name}\(.*?(?=^\S)", code, re.DOTALL | re.MULTILINE)[0], namespace)
    return namespace[name]


def create_two_episode_batch():
    """One episode terminates after three steps. The other is truncated after two, in a state with value 8."""
    return Batch(
        np.zeros((5, 1)),
        np.zeros((5, 1)),
        None,
        np.array([3, 2]),
        rewards=np.float32([1, 2, 3, 1, 1]),
        first_steps=np.zeros(2, int),
        terminated=np.array([True, False]),
        truncated=np.array([False, True]),
        last_observations=np.zeros((2, 1)),
        gamma=0.5,
        values=np.float32([2, 1, 4, 6, 2]),
        tail_values=np.float32([0, 8]),
    )


def create_constant_model(env, outputs, **kwargs):
    """A model whose action network returns ``outputs`` for every observation."""
    model = REINFORCEBaseline.textbook("MlpPolicy", env, seed=0, **kwargs)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data.copy_(torch.tensor(outputs))
    return model


@pytest.mark.parametrize("page", [*filter(read_examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    original_train = PolicyGradientAlgorithm.train
    train_calls = []
    monkeypatch.setattr(PolicyGradientAlgorithm, "train", lambda model: train_calls.append(original_train(model)))
    # The quickstart test trains for the full default.
    monkeypatch.setattr("sb3_pg.algorithms.base.DEFAULT_TIMESTEPS", 1000)
    namespace = {"__name__": "__main__"}
    for language, code in read_examples(page):
        if language == "python":
            code = code.replace("n_workers=2", "n_workers=0")  # The same episodes, without starting processes.
            exec(compile(code, page.name, "exec"), namespace)
        else:
            for line in code.splitlines():
                main(shlex.split(line, comments=True)[1:])
    assert train_calls, f"No example in {page.name} trained a model."
    assert [pattern for pattern in EXPECTED_OUTPUTS.get(page.name, ()) if not any(Path().glob(pattern))] == []


def test_example_zoo_config_trains():
    config = re.search(r"```yaml\n(.*?)```", read_page("zoo.md"), re.DOTALL)[1]
    Path("config.yml").write_text(config.replace("MyEnv-v0", "CartPole-v1"))
    main(shlex.split("train --env CartPole-v1 --conf-file config.yml -n 100 --eval-freq -1"))
    model = REINFORCEBaseline.load("logs/reinforce_baseline/CartPole-v1_1/CartPole-v1.zip")
    assert model.learning_rate == sb3_pg.LinearDecay(3e-3)
    assert model.policy.activation_fn is torch.nn.Tanh


def test_n_step_example_matches_builtin_estimators():
    n_step = load_extension("n_step")
    batch = create_two_episode_batch()
    assert_allclose(n_step(batch, 2), [[3, 3.5, 3, 3.5, 5], [2, 1, 4, 6, 2]])
    assert_allclose(n_step(batch, 1), OneStepTD()(batch))
    assert_allclose(n_step(batch, 3), CriticReturn()(batch))


def test_time_baseline_example_tracks_mean_return_per_time_step():
    baseline = load_extension("TimeBaseline")(horizon=4, decay=0.5)
    batch = create_two_episode_batch()
    returns = np.float32([6, 5, 3, 2, 1])
    assert_allclose(baseline.predict(batch, returns), 0)
    baseline.fit(batch, returns)
    assert_allclose(baseline.predict(batch, 0 * returns), [4, 3, 3, 4, 3])
    baseline.fit(batch, returns + 3)
    assert_allclose(baseline.predict(batch, returns), [6, 5, 5, 6, 5])


@pytest.mark.parametrize(
    ("env", "outputs", "expected_kl"),
    [("CartPole-v1", [0, np.log(3)], np.log(4 / 3) / 2), ("Pendulum-v1", [2.0], 2)],
)
def test_kl_penalty_example_matches_closed_form(env, outputs, expected_kl):
    kl_penalty = load_extension("kl_penalty", reference=create_constant_model(env, outputs).policy)
    policy = create_constant_model(env, [0.0] * len(outputs)).policy
    steps = TensorSteps(torch.ones(7, *policy.observation_space.shape), torch.zeros(7), None, None, None)
    assert kl_penalty(policy, steps).item() == pytest.approx(0.1 * expected_kl, 1e-5)


def test_kl_penalty_example_moves_policy_toward_reference():
    reference = create_constant_model("CartPole-v1", [0, np.log(3)]).policy
    model = create_constant_model(
        "CartPole-v1",
        [0.0, 0.0],
        learning_rate=0.01,
        estimator=lambda batch: (batch.values, batch.values),
        extra_loss=load_extension("kl_penalty", reference=reference),
        n_episodes=1,
    )
    model.learn(1)
    # At a uniform policy the divergence's gradient is ± log(3) / 4, and the textbook rule sums over the steps.
    step = 0.01 * 0.1 * np.log(3) / 4 * model.num_timesteps
    assert_allclose(model.policy.action_net.bias.detach(), [-step, step], rtol=1e-4)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_api_reference_lists_every_public_name():
    listed = [pkgutil.resolve_name(path) for path in re.findall(r"\.\. auto\w+:: ([\w.]+)", read_page("api.md"))]
    public = [getattr(module, name) for module in (sb3_pg, sb3_pg.diagnostics) for name in module.__all__]
    assert [member for member in public if not inspect.ismodule(member) and member not in listed] == []
    assert [member for member in listed if not member.__doc__] == []


def test_logs_page_lists_every_logged_key():
    logged_keys = set()
    for algorithm in (REINFORCEBaseline, A2C):
        model = algorithm("MlpPolicy", "Pendulum-v1", target_kl=0.1)
        model.set_logger(configure(None, []))
        model.logger.dump = lambda step, logger=model.logger: logged_keys.update(logger.name_to_value)
        model.learn(200)
    assert logged_keys | {"rollout/success_rate"} == set(re.findall(r"`(\w+/\w+)`", read_page("logs.md")))


def test_quickstart_solves_cartpole_and_reloads_model(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    trained_return, reloaded_return = re.findall(r"model: ([\d.]+)", capsys.readouterr().out)
    assert trained_return == reloaded_return
    assert float(trained_return) >= 450
    assert Path("logs/demo/learning_curve.png").exists()
