"""The file `log/member`, which gives a data folder its identity in a replica set."""

import os
from contextlib import closing

import msgspec

from qmesh.broker.store import IDisk
from qmesh.broker.store.replicas import MEMBER_NAME

_DRAFT_NAME = f"{MEMBER_NAME}.new"


def new_id() -> int:
    """Small enough for any JSON parser."""
    return int.from_bytes(os.urandom(6), "little") | 1


class MemberFile(msgspec.Struct, frozen=True):
    folder_id: int = msgspec.field(default_factory=new_id)
    """The in-sync set names this. It is drawn anew whenever the folder may have lost something."""
    set_id: int = 0
    epoch: int = 0
    """The highest that this member has led or followed."""
    generation: int = 0
    """The highest of the in-sync set that it has heard of."""
    is_whole: bool = True
    """False while it is being seeded, when its files may not fit together."""
    inode: int = 0
    """Of this file, which is another in a copy of the folder."""


def read_member_file(disk: IDisk) -> MemberFile:
    """A copy of a folder may be out of date, so it doesn't inherit the identity."""
    try:
        with closing(disk.open(MEMBER_NAME)) as file:
            member = msgspec.json.decode(file.read(0, file.size()), type=MemberFile)
    except (FileNotFoundError, msgspec.DecodeError):
        return MemberFile()
    disk.sync_folder("log")  # a killed process may have left it unsynced
    is_copy = member.inode != disk.stat(MEMBER_NAME).inode
    return msgspec.structs.replace(member, folder_id=new_id()) if is_copy else member


def write_member_file(disk: IDisk, member: MemberFile) -> None:
    with closing(disk.create(_DRAFT_NAME)) as file:
        file.append(msgspec.json.encode(msgspec.structs.replace(member, inode=disk.stat(_DRAFT_NAME).inode)))
        file.sync()
    disk.rename(_DRAFT_NAME, MEMBER_NAME)
    disk.sync_folder("log")
