"""Failures that we foresee. Each message names the cause and the next step."""

USAGE = 4
INCOMPLETE = 3


class RemoteGpuError(Exception):
    exit_code = INCOMPLETE


class UsageError(RemoteGpuError):
    """A setting, option or checkout that cannot work."""

    exit_code = USAGE


# Its name in the first release, which providers import.
UsageProblem = UsageError


class ProviderError(RemoteGpuError):
    """A call to the provider failed. From `launch`, it means that a machine may exist."""


class KeyRefused(ProviderError):
    exit_code = USAGE


class NoOffers(ProviderError):
    """No machine fits the settings."""


class OfferTaken(ProviderError):
    """Nothing was rented; another offer may do."""


class SoldOut(OfferTaken):
    """Nothing was rented, and no other offer of this flavor would fare better."""


class MachineGone(ProviderError):
    """The machine has ended, so there is no point in trying to reach it again."""


class RentingRefused(ProviderError):
    """Nothing was rented, and no other offer would fare better."""


class ProtocolError(RemoteGpuError):
    """A machine sent something that our agent never would."""


# Its name in the first release.
Misbehaviour = ProtocolError
