"""What is asked of every provider alike: registry logins, links, and the commands' wording."""

import argparse
import json

import pytest
import responses

from pytest_remotegpu.cli import doctor, machines
from pytest_remotegpu.core.fleet.labels import Label
from pytest_remotegpu.core.model import Instance, Offer, Status
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.job.source import choose_link
from pytest_remotegpu.providers import Launch, MachineTraits, Provider, load_provider
from tests.harness import NOWHERE, SSH
from tests.providers.support import settings_with


@pytest.mark.parametrize(
    ("image", "login", "sent"),
    [
        ("ghcr.io/me/ci:1", "me:s3:cr@t", "-u me -p s3:cr@t ghcr.io"),
        ("me/ci", " me:s3:cr@t\r\n", "-u me -p s3:cr@t docker.io"),
        ("host:5000/ci", "$oauthtoken:s3:cr@t", "-u $oauthtoken -p s3:cr@t host:5000"),
        ("me/ci", "-u me  -p s3:cr@t quay.io", "-u me -p s3:cr@t quay.io"),
    ],
)
@responses.activate
def test_vast_is_given_the_login(monkeypatch, image, login, sent):
    monkeypatch.setenv("VAST_API_KEY", "dummy-key")
    provider, shown = load_provider(settings_with(image=image, image_login=login)), []
    provider.debug = shown.append
    provider.refuse_unsupported()
    create = responses.put(f"{NOWHERE}/api/v0/asks/7/", json={"new_contract": 5})
    provider.launch(Offer("7", "host", "T4"), Launch("label", 0, 0, "ssh-ed25519 AAAA"))
    request = json.loads(create.calls[0].request.body)
    assert request.pop("image_login") == sent
    assert provider.masked == ("dummy-key", "s3:cr@t")
    assert "cr@t" not in repr([request, shown, provider.settings, provider.settings.for_report()])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image_login": "hush"}, "must be USER:TOKEN"),
        ({"image_login": "me:hush hush"}, "must be USER:TOKEN"),
        ({"image_login": "me:--hush"}, "must be USER:TOKEN"),
        ({"image_login": "me:hush'"}, "must be USER:TOKEN"),
        ({"image_login": "me:dummy-key"}, "holds the account key"),
        ({"image_login": "me:hush", "image": None}, "Set `image` too"),
        ({"image_login": "me:hush", "provider": "local"}, "cannot honour --remote-gpu-image-login"),
        ({"image_login": "me:hush", "provider": "ssh"}, "cannot honour --remote-gpu-image-login"),
    ],
)
def test_a_login_that_cannot_work_is_refused_unshown(monkeypatch, options, words):
    monkeypatch.setenv("VAST_API_KEY", "dummy-key")
    provider = load_provider(settings_with(**{"image": "me/ci", **options}))
    with pytest.raises(UsageError, match=words) as raised:
        provider.refuse_unsupported()
    assert "hush" not in str(raised.value)


class Unpriced(Provider):
    name = "unpriced"
    launch = destroy = None

    def offers(self):
        return [Offer(f"t4#{number}", str(number), "T4") for number in range(9)]

    def instances(self, labels=None):
        return [Instance("1", str(Label("0" * 12, 0, 5)), Status.RUNNING, created_at=1.0)]


def with_links(links, **options):
    provider = Unpriced(settings_with(**options))
    provider.traits = MachineTraits(priced=False, links=links)
    return provider


def test_the_link_follows_the_provider():
    assert choose_link(with_links(("http", "logs"))) == "auto"
    assert choose_link(with_links(("http", "logs"), ref="main")) == "logs"
    assert choose_link(with_links(("logs",))) == "logs"
    with pytest.raises(UsageError, match="has no link=ssh; it has http and logs"):
        choose_link(with_links(("http", "logs"), link="ssh"))
    with pytest.raises(UsageError, match="no link=logs, which `repo` and `ref` need"):
        choose_link(with_links(("http",), ref="main"))
    with pytest.raises(UsageError, match="link=http tests the working tree"):
        choose_link(with_links(("http", "logs"), link="http", ref="main"))


@pytest.mark.parametrize(
    ("links", "programs"),
    [
        (("http",), {}),
        (("logs",), {"git": "problem"}),
        (("ssh",), {"ssh": "problem"}),
        (("ssh", "logs"), {"ssh": "warning", "git": "warning"}),
    ],
)
def test_doctor_asks_only_for_what_the_links_need(monkeypatch, tmp_path, capsys, links, programs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(doctor, "load_provider", lambda settings: with_links(links))
    doctor.doctor(argparse.Namespace(json=True))
    rows = {row["check"]: row for row in json.loads(capsys.readouterr().out)}
    assert {name: rows[name]["result"] for name in ("ssh", "git") if name in rows} == programs
    assert rows["offers"]["detail"] == "1 offer, without prices"
    assert "`remotegpu reap --provider=unpriced`" in rows["leftovers"]["detail"]


def test_an_unknown_price_is_not_shown_as_free(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    for command in (machines.offers, machines.ps):
        command(with_links(("logs",)), argparse.Namespace(json=True))
        (row,) = json.loads(capsys.readouterr().out)
        assert (row["price_per_hour"], row.get("cost_usd")) == (None, None)


def test_a_run_shows_and_stores_no_login(project, sim):
    project.write(test_a="def test_a(): pass")
    options = ("--remote-gpu-image=me/hush-hush", "--remote-gpu-image-login", "me:hush-hush")
    result = project.pytest(*SSH, *options, "--remote-gpu-debug", "--remote-gpu-install=false")
    assert sim.calls("create")[0].body["image_login"] == "-u me -p hush-hush docker.io"
    assert "image: me/***" in result.output
    assert "hush-hush" not in result.output + json.dumps(result.report)


@pytest.mark.parametrize(
    ("provider", "names"),
    [
        ("nvidia", ["instance-type", "NGC_API_KEY", "NGC_RESULTS_KEY", "NGC_CLI_ORG"]),
        ("vast-serverless", ["VAST_API_KEY", "`endpoint`"]),
    ],
)
def test_one_message_names_all_that_is_missing(project, provider, names):
    project.write(test_a="def test(): pass")
    result = project.pytest("--remote-gpu", f"--remote-gpu-provider={provider}")
    assert (result.code, result.output.count("ERROR")) == (4, 1), result
    for output in (result.output, project.remotegpu("doctor", f"--provider={provider}").output):
        assert [name for name in names if name not in output] == []
