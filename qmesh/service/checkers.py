"""The stock `twisted.cred` checkers that a broker's options name."""

import os

from twisted.cred.checkers import ICredentialsChecker, InMemoryUsernamePasswordDatabaseDontUse
from twisted.cred.credentials import IUsernamePassword

from qmesh.plugin import StartupError
from qmesh.service.options import BrokerOptions


def checkers_of(options: BrokerOptions) -> list[ICredentialsChecker]:
    """Those among the `plugins`, and then the one that `auth` describes."""
    checkers = [ICredentialsChecker(each) for each in options.plugins if ICredentialsChecker.providedBy(each)]
    if options.auth is not None:
        checkers.append(_from_description(options.auth))
    for checker in checkers:
        if IUsernamePassword not in checker.credentialInterfaces:
            raise StartupError(
                f"the checker {type(checker).__name__} takes no passwords: give one that checks IUsernamePassword"
            )
    return checkers


def _from_description(description: str) -> ICredentialsChecker:
    """No error repeats what follows the type, which may be a secret."""
    from twisted.cred import strcred

    try:
        checker: ICredentialsChecker = strcred.makeChecker(description)
    except strcred.InvalidAuthType as error:
        known = ", ".join(sorted(each.authType for each in strcred.findCheckerFactories()))
        raise StartupError(f"auth: there is no checker {error.args[0]!r}: use one of {known}") from None
    except (strcred.StrcredException, ValueError) as error:
        raise StartupError(f"auth: {error}: write it like file:/etc/qmesh/passwords") from None
    if isinstance(checker, InMemoryUsernamePasswordDatabaseDontUse):  # strcred fills it with text, and it takes bytes
        checker.users = {os.fsencode(name): os.fsencode(password) for name, password in checker.users.items()}
    return checker
