"""Finding the account's key, two-factor sessions, and keys with narrow rights."""

import pytest

from pytest_remotegpu.errors import KeyRefused, UsageError
from pytest_remotegpu.providers.vast.keys import find_keys

SESSION, LASTING = ".config/vastai/vast_tfa_key", ".config/vastai/vast_api_key"


@pytest.fixture
def save(tmp_path):
    (tmp_path / "home/.config/vastai").mkdir(parents=True)
    return lambda name, key: (tmp_path / "home" / name).write_bytes(key.encode())


def test_where_keys_are_looked_for(monkeypatch, save):
    assert find_keys() == []
    files = (".vast_api_key", LASTING, SESSION)
    variables = ("VAST_AI_API_KEY", "VASTAI_API_KEY", "VAST_API_KEY")
    for name in files:
        save(name, f"\ufeff{name}\r\n\r\n")
    for name in variables:
        monkeypatch.setenv(name, f" {name}\n")
    assert [key.text for key in find_keys()] == [*files, *variables][::-1]
    save(LASTING, "two\nlines")
    assert len(find_keys()) == 5
    monkeypatch.setenv("VAST_API_KEY", "two\nlines")
    with pytest.raises(UsageError, match="more than a key"):
        find_keys()


def test_an_expired_session_gives_way_to_the_lasting_key(vast, account, save, monkeypatch):
    monkeypatch.delenv("VAST_API_KEY")
    save(SESSION, "old-session")
    save(LASTING, account.api_key)
    account.refused_keys["old-session"] = "session_expired"
    provider = vast()
    assert set(provider.secrets) == {"old-session", account.api_key}
    assert provider.check_access() == 25
    assert "vast_tfa_key has no two-factor session" in provider.cautions[0]


def test_a_plain_key_in_a_variable_does_not_hide_a_session(vast, account, save):
    save(SESSION, "the-session")
    account.refused_keys[account.api_key], account.other_keys["the-session"] = "two_factor", 1
    assert vast().check_access() == 25


@pytest.mark.parametrize("refusal", ["two_factor", "session_expired"])
def test_without_a_session_the_advice_is_to_log_in(vast, account, save, refusal):
    save(LASTING, "another-plain-key")
    account.refused_keys.update(dict.fromkeys([account.api_key, "another-plain-key"], refusal))
    with pytest.raises(KeyRefused, match="vastai tfa login"):
        vast().check_access()


def test_a_wrong_key_is_not_passed_over(vast, account, save, monkeypatch):
    save(LASTING, account.api_key)
    monkeypatch.setenv("VAST_API_KEY", "mistyped")
    with pytest.raises(KeyRefused, match=r"from VAST_API_KEY .* Make a new key"):
        vast().check_access()


def test_a_session_that_ends_in_mid_run_does_not_stop_the_teardown(vast, account, save):
    provider, (machine,) = vast(), account.add_foreign(1)
    provider.check_access()
    account.refused_keys[account.api_key] = "session_expired"
    # That account's listing would lack the machine, which would then count as gone.
    save(LASTING, "of-another-account")
    account.other_keys.update({"of-another-account": 2, "a-new-session": 1})
    with pytest.raises(KeyRefused):
        provider.instances()
    save(SESSION, "a-new-session")
    provider.destroy([str(machine.id)])
    assert machine.destroyed_at


def test_a_key_that_may_not_destroy_in_bulk_destroys_one_by_one(vast, account):
    account.inject("bad_key", variant="out_of_scope", on="destroy_bulk", times=None)
    machines = account.add_foreign(3)
    vast().destroy([str(machine.id) for machine in machines])
    assert all(machine.destroyed_at for machine in machines)
