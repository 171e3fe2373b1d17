"""Remembers the paths that were created by a process other than an updater, so that a dropped copy is not trusted."""

from callwarden.detection.access.index import get_directory
from callwarden.detection.access.templates import get_path_template
from callwarden.detection.patterns import get_patterns, get_program_patterns, list_program_files
from callwarden.detection.policy import Policy
from callwarden.detection.relocation.matching import KnownPrograms, Move
from callwarden.events.accesses import Access, Detail, Operation
from callwarden.events.grouped import ProcessEvent
from callwarden.events.process import is_server

_MAX_PATHS = 4096
# These can put a whole directory at their target.
_DIRECTORY_OPERATIONS = frozenset({Operation.RENAME, Operation.LINK, Operation.MOUNT})
CREATING_OPERATIONS = _DIRECTORY_OPERATIONS | {Operation.WRITE, Operation.CHMOD}


class UntrustedPaths:
    """Past `_MAX_PATHS` every path is untrusted, so that a flood of writes cannot evict an entry."""

    def __init__(self, known_programs: KnownPrograms) -> None:
        self._known_programs = known_programs
        self._is_by_server: dict[str, bool] = {}  # by template

    def can_create_program(self, access: Access) -> bool:
        if access.error or access.detail == Detail.SOURCE:
            return False
        template = get_path_template(access.target)
        directory, _, name = template.rpartition("/")
        if name in self._known_programs.name_templates:
            return True
        return access.operation in _DIRECTORY_OPERATIONS and (
            directory in self._known_programs.directory_templates
            or get_patterns("@installed_programs").matches(template)
        )

    def add_access(self, event: ProcessEvent[Access], policy: Policy) -> None:
        """Takes an access for which `can_create_program` holds."""
        if len(self._is_by_server) > _MAX_PATHS:
            return
        access = event.event
        template = get_path_template(access.target)
        if event.lineage.server or is_server(event.process.pid, event.program, event.lineage):
            self._is_by_server[template] = True
        elif not (_is_by_updater(event) or (access.time and policy.is_in_maintenance(access.time))):
            self._is_by_server.setdefault(template, False)

    def forbids(self, program: str, move: Move) -> bool:
        """Any job may install another version beside the known one. A network server may install nothing."""
        if len(self._is_by_server) > _MAX_PATHS:
            return True
        for file in set(list_program_files(program)) - set(list_program_files(move.known_program)):
            template = get_path_template(file)
            while template:
                if template in self._is_by_server and (self._is_by_server[template] or not move.is_version_change):
                    return True
                template = get_directory(template)
        return False


def _is_by_updater(event: ProcessEvent[Access]) -> bool:
    programs = (event.program, *(ancestor.program for ancestor in event.lineage.ancestry))
    return any(map(get_program_patterns("@updaters").matches, programs))
