"""A switch's counters under common names, whichever command printed them.

Pauses that a port received were sent by the host or switch at its other end.
"""

import re
from dataclasses import dataclass, field

from iostall.importers.saved.cells import number, scaled, slug
from iostall.importers.saved.readings import Labels, Readings, Term

_SIGNALS = {
    "bytes": ("link_bytes_per_second", 1),
    "discards": ("link_drops_per_second", 1),
    "errors": ("link_errors_per_second", 1),
    "pause": ("link_pauses_per_second", 1),
    "pfc": ("link_pauses_per_second", 1),
    "pause_us": ("link_paused_fraction", 1e-6),
    "ecn_marked": ("link_ecn_marks_per_second", 1),
}
# The names of NX-OS, EOS, SONiC and Cumulus Linux, as `slug` spells them.
_SPELLINGS = {
    "rx_bytes": "eth_inbytes vdc_lvl_in_bytes inoctets",
    "tx_bytes": "eth_outbytes vdc_lvl_out_bytes outoctets counter_bytes tx_byts",
    "rx_discards": "input_discard input_discards indiscards eth_indiscard eth_indisc rx_drp rx_no_buffer_discard",
    "tx_discards": "output_discard output_discards outdiscards eth_outdiscard eth_outdisc tx_drp drop_pkts "
    "wreddrp_pkts wred_afd_tail_drop_pkts wd_tail_drop_pkts tx_unicast_no_buffer_discard",
    "rx_errors": "input_error input_errors rcv_err eth_rcv_err eth_inerr totalinerrors rx_err",
    "tx_errors": "output_error output_errors xmit_err eth_xmit_err eth_outerr totalouterrors tx_err",
    "rx_pause": "pause_input eth_inpause rxpause",
    "tx_pause": "pause_output eth_outpause txpause",
    "rx_pfc": "rxppp rxframes rxpfc rx_pause_packets",
    "tx_pfc": "txppp txframes txpfc tx_pause_packets",
    "rx_pause_us": "total_rx_pause_time_us rx_pause_duration",
    "tx_pause_us": "tx_pause_duration",
    "tx_ecn_marked": "ecnmarked_pkts ecn_pkts ecn_marked_pkts tx_ecn_marked_packets",
}
_COMMON = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_SHORT_PORTS = {"Eth": "Ethernet", "Et": "Ethernet", "Po": "port-channel"}


@dataclass
class Port:
    out: Readings
    name: str
    more: Labels = field(default_factory=dict)

    @property
    def labels(self) -> Labels:
        name = re.sub(r"^(Eth|Et|Po)(?=\d)", lambda short: _SHORT_PORTS[short[0]], self.name)
        return {"interface": name, "role": "switch", **self.more}

    def counter(self, title: str, cell: object) -> None:
        """Switches group thousands with commas."""
        name = _COMMON.get(slug(title), slug(title))
        direction, _, counted = name.partition("_")
        terms = []
        if direction in ("rx", "tx") and counted in _SIGNALS:
            signal, scale = _SIGNALS[counted]
            terms.append(Term(signal, self.labels | {"direction": direction}, scale))
        value = number(cell.replace(",", "") if isinstance(cell, str) else cell)
        self.out.add("counter", name, value, self.labels, *terms)

    def level(self, name: str, cell: object, scale: float = 1) -> None:
        self.out.add("level", name, scaled(number(cell), scale), self.labels)

    def link(self, mtu_bytes: object, bits_per_second: float | None) -> None:
        self.level("link_mtu_bytes", mtu_bytes)
        self.level("link_capacity_bytes_per_second", bits_per_second or None, 1 / 8)
