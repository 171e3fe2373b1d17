"""An input that is not understood is refused with its cause, and the advice in the message works."""

import bz2
import lzma

import pytest

from callwarden.errors import InputError
from tests.support.helpers import filter_calls, parse_records

TITLES = ",".join(f"t_{index}" for index in range(12))
NUMBERS = ",".join(map(str, range(40, 16, -2)))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        ("open read".encode("utf-16"), "UTF-16"),
        (bz2.compress(b"open read"), "bzcat"),
        (lzma.compress(b"open read"), "xzcat"),
        (b"\x0a\x0d\x0d\x0a\x1c\0\0\0\x4d\x3c\x2b\x1a\x01\0", "sysdig -r"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 12\n", "Git LFS"),
        ("<!DOCTYPE html>\n<title>Not Found</title>\n", "HTML"),
        ('{\n  "pid": 7,\n  "call": "read"\n}\n', "jq -c"),
        ('[{"pid": 7, "call": "read"}, {"pid": 7, "call": "read"}]', "JSON array"),
        (f"hash,{TITLES},malware\nc0ffee,{NUMBERS},1\n", "table"),
        (f"hash {TITLES} malware\nc0ffee {NUMBERS} 1\n".replace(",", " "), "table"),
        (f"{'ab' * 16},{NUMBERS}\n{'cd' * 16},{NUMBERS}\n", "table"),
        (f"{NUMBERS},0\n{NUMBERS},1\n" * 3, "table"),
        ("benign,NtClose,NtOpenFile\nmalware,NtClose,NtWriteFile,NtClose\n", "table"),
        ("Report\n\nsensor;state\nfan;running\npump;stopped\n", "table"),
        ("size,pages\n12,3\n40,7\n", "table"),
        ("pid,name\n1,systemd\n20,sshd\n", "--format columns"),
        ("  PID COMMAND\n    1 systemd\n   20 sshd\n", "--format columns"),
        ("Process: sample.exe\nAPI: NtCreateFile\nStatus: SUCCESS\n", "none of"),
        ("NtCreateFile SUCCESS\nNtClose SUCCESS\nNtClose FAILURE\n", "none of"),
        ("The tracer was not able to open the device\n", "none of"),
        ("% time     seconds  usecs/call     calls    errors syscall\n 59.63 1.8 1981 641 19 poll\n", "summary"),
        ("Attaching 1 probe...\n\n@[tracepoint:syscalls:sys_enter_read]: 9\n", "counts"),
        ("type=SYSCALL msg=audit(1.0:1): arch=80000016 syscall=3 a0=0 ppid=1 pid=7 auid=0 uid=0\n", "arch=80000016"),
        ('{"name": "sensor", "reading": {"volts": 230}}', "--field call=KEY"),
        ('{"call": "read", "from": {"pid": 7}, "to": {"pid": 8}}', "--field pid=KEY"),
        ('{"call": "read", "proc": {"id": 7}}', "--field pid=KEY"),
        ('{"rule": "x", "output_fields": {"evt.type": "read", "proc.name": "a"}}', "%proc.pid"),
        ('{"rule": "x", "output_fields": {"proc.pid": 7}}', "%evt.type"),
        ("10:00:00.100000000: Warning A file was opened (file=/etc/shadow)\n", "json_output"),
        ("🚀 process default/shop /usr/bin/id\n💥 exit    default/shop /usr/bin/id 0\n", "getevents -o json"),
        ('{"name": "shop", "pid": 7, "level": 30, "msg": "started"}', "--field call=KEY"),
        ('{"call": "read", "task": {"id": 7}}', "--field pid=KEY"),
        ('{"eventName": "Login", "identity": {"type": "root"}}', "one process.*--field call=KEY"),
        ("pid,syscall\n7,257\n7,0\n", "--arch"),
        ('{"MESSAGE": "started", "_TRANSPORT": "stdout", "_PID": "7"}', "no calls"),
    ],
)
def test_input_without_calls_reports_the_reason(content, reason):
    with pytest.raises(InputError, match=reason):
        parse_records(content)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("pid,name\n7,Login\n", {"format": "columns"}, [(7, "Login")]),
        ("pid,syscall\n7,257\n", {"arch": "x86_64"}, [(7, "openat")]),
        ('{"eventName": "Login", "identity": {"type": "root"}}', {"fields": {"call": "eventName"}}, [(0, "Login")]),
        ("on to\n", {"format": "names"}, [(0, "on"), (0, "to")]),
        ('{"call": "read", "from": {"pid": 7}, "to": {"pid": 8}}', {"fields": {"pid": "to.pid"}}, [(8, "read")]),
        ('{"name": "Login"}', {"fields": {"call": "name"}}, [(0, "Login")]),
    ],
)
def test_option_from_the_message_makes_the_input_readable(content, options, expected):
    assert filter_calls(parse_records(content, **options)[0]) == expected


def test_field_option_with_a_missing_key_is_an_error():
    with pytest.raises(InputError, match="no key holds the pid"):
        parse_records('{"call": "read", "pid": 7}', fields={"pid": "process.id"})


@pytest.mark.parametrize(
    "content",
    [
        "LdrLoadDll,NtOpenFile,NtClose\nNtOpenFile,NtClose,NtClose\n",
        "openat,read,close\nbrk,mmap,munmap\n",
        '["kernel32.CreateFileW", "std::thread::join", "Login"]',
        "Login\n",
    ],
)
def test_list_of_names_is_not_taken_for_a_table(content):
    records, malformed_count = parse_records(content)
    assert (len(records), malformed_count) == (content.count(",") + max(content.count("\n"), 1), 0)
