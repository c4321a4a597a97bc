"""`--auth folder:PATH`: each user's password is in a file of that name, as Docker and Kubernetes mount secrets."""

import hmac
import os
from pathlib import Path

from twisted.cred.checkers import ICredentialsChecker
from twisted.cred.credentials import IUsernamePassword
from twisted.cred.error import UnauthorizedLogin
from twisted.cred.strcred import ICheckerFactory
from twisted.plugin import IPlugin
from zope.interface import implementer


@implementer(ICredentialsChecker)
class FolderChecker:
    credentialInterfaces = (IUsernamePassword,)

    def __init__(self, folder):
        self.folder = Path(folder)

    def requestAvatarId(self, credentials):
        for file in self.folder.iterdir():  # A name from a client never becomes a path.
            if os.fsencode(file.name) == credentials.username:
                password = file.read_bytes().strip()
                if password and hmac.compare_digest(password, credentials.password):
                    return credentials.username
        raise UnauthorizedLogin()


@implementer(IPlugin, ICheckerFactory)
class FolderCheckerFactory:
    authType = "folder"
    authHelp = "Checks each password against the file that has the user's name."
    argStringFormat = "The folder's path."
    credentialInterfaces = FolderChecker.credentialInterfaces

    def generateChecker(self, argstring):
        return FolderChecker(argstring)
