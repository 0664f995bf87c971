from pytest_remotegpu.agent.daemon.supervisor import Supervisor
from pytest_remotegpu.protocol.journal import Journal


def test_an_unknown_command_fails_the_machine(tmp_path):
    journal, events = Journal(str(tmp_path / "journal")), []
    journal.listener = events.append
    Supervisor(str(tmp_path), journal).obey({"do": "novel"})
    (event,) = events
    assert event["t"] == "failed"
    assert "unknown command novel" in event.values()
