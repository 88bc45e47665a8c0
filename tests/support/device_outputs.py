"""What drivers and vendors' tools print, with places for the figures."""

DRIVER = """\
IO stats: Enabled, peer IO stats: Disabled
Active Process: 2
Reads\t\t: n=12 ok=11 err=1 readMiB={} io_state_err=0
Reads\t\t: Bandwidth(MiB/s)=900 Avg-Latency(usec)=70
Sparse Reads\t: n=99 io=0 holes=0 pages=0
Writes\t\t: n=3 ok=3 err=0 writeMiB=6 io_state_err=4 pg-cache=0 pg-cache-fail=0 pg-cache-eio=0
Writes\t\t: Bandwidth(MiB/s)=0 Avg-Latency(usec)=0
Ops\t\t: Read=2 Write=0 BatchIO=0
"""
CUFILE = (
    "GPU {} Read: bw=6.3 util(%)=7 n={} posix={} unalign=1 r_sparse=0 err=0 MiB={} "
    "Write: bw=0 util(%)=0 n=5 posix=0 unalign=0 err=0 MiB=9 BufRegister: n=8 err=3 free=0 MiB=8\n"
)
AMD = {
    "gpu": 3,
    "usage": {"gfx_activity": {"value": 41, "unit": "%"}, "umc_activity": "N/A"},
    "mem_usage": {"used_vram": {"value": 283, "unit": "MB"}},
    "clock": {"gfx_0": {"clk": {"value": 2100, "unit": "MHz"}}},
    "temperature": {"edge": "N/A", "hotspot": {"value": 60, "unit": "C"}},
    "power": {"socket_power": {"value": 498, "unit": "W"}},
}
NFS = (
    "device s:/e mounted on /m with fstype nfs statvers=1.1\n\txprt: tcp 8 0 1 0 1 6 6 0 1 0\n"
    "\tper-op statistics\n\tREAD: 1 1 0 2 1 6 7 7\n"
)
