"""Grades a new peer or a new listening port."""

import errno

from callwarden.detection.access.novelty import ROUTINE, Actor, Grade, Novelty
from callwarden.detection.access.templates import is_endpoint_template
from callwarden.detection.patterns import get_patterns
from callwarden.events.accesses import Operation
from callwarden.protocol.detections import Severity

LOW, MEDIUM, HIGH = Severity.LOW, Severity.MEDIUM, Severity.HIGH


def grade_outbound(novelty: Novelty) -> Grade:
    template = novelty.template
    if not is_endpoint_template(novelty.access.operation, template):
        return _grade_unix_socket(novelty)
    port = template.rpartition(":")[2]
    known = novelty.get_service_targets()
    device = novelty.get_device_targets()
    if novelty.is_in("@industrial_ports"):
        is_neighbour = known.has_subnet(template)
        return Grade(
            MEDIUM if is_neighbour else HIGH, "contacted a field device that it has never used", ("T1692.001",)
        )
    if novelty.is_in("@infrastructure_ports") and (device.has_subnet(template) or known.has_port(port)):
        return ROUTINE
    # Port 0 is an ICMP socket's, or a probe of the routing table that sends nothing.
    is_probe = port == "0" or novelty.is_by("ping", "ping6", "traceroute*")
    is_used_elsewhere = device.has_endpoint(template) or _is_local_service(novelty, port)
    if known.has_subnet(template) or is_probe or (novelty.actor is Actor.MAINTENANCE and is_used_elsewhere):
        severity = LOW
    else:
        severity = MEDIUM if is_used_elsewhere else novelty.select(exposed=HIGH, service=HIGH, maintenance=MEDIUM)
    return Grade(severity, "contacted a peer that it has never used", ("T1071",))


def grade_listen(novelty: Novelty) -> Grade:
    template = novelty.template
    if not is_endpoint_template(Operation.LISTEN, template):
        return Grade(LOW, "opened a new Unix socket", ("T1559",))
    port = template.rpartition(":")[2]
    if novelty.get_service_targets(Operation.ACCEPT).has_port(port):  # training began after the service had started
        return ROUTINE
    is_restart = novelty.get_program_targets().has_endpoint(template)
    is_datagram = not novelty.key.startswith(("tcp://", "ip://"))
    severity = LOW if is_restart or (is_datagram and novelty.actor is Actor.MAINTENANCE) else HIGH
    return Grade(severity, "opened a port that it has never listened on", ("T1571",))


def grade_accept(novelty: Novelty) -> Grade:
    template = novelty.template
    if not is_endpoint_template(Operation.ACCEPT, template):
        return ROUTINE
    is_neighbour = novelty.get_service_targets().has_subnet(template)
    if get_patterns("@industrial_ports").matches(template):
        return Grade(MEDIUM if is_neighbour else HIGH, "accepted a new master on a control port", ("T0848",))
    is_expected = is_neighbour or get_patterns("@web_ports").matches(template) or novelty.is_in("@loopback")
    return Grade(LOW if is_expected else MEDIUM, "accepted a connection from a new peer", ("T1133",))


def grade_redirection(novelty: Novelty) -> Grade:
    is_expected = novelty.is_by("@system_managers", "@login_servers", "inetd", "xinetd")
    return Grade(LOW if is_expected else HIGH, "connected its standard streams to a peer", ("T1059.004",))


def _grade_unix_socket(novelty: Novelty) -> Grade:
    if novelty.access.error == errno.ENOENT or novelty.is_in("@system_sockets"):
        return ROUTINE
    severity = novelty.select(exposed=MEDIUM, service=LOW, maintenance=LOW)
    return Grade(severity, "contacted a local service that it has never used", ("T1559",))


def _is_local_service(novelty: Novelty, port: str) -> bool:
    operations = (Operation.LISTEN, Operation.ACCEPT)
    return novelty.is_in("@loopback") and any(novelty.get_device_targets(each).has_port(port) for each in operations)
