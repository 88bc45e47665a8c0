"""When a link or a host counts as full, lossy or paused. The report's rules and the matrix share these limits."""

# A measured rate, as a share of the link's speed. Protocol overhead and pauses between requests take the rest.
FULL_LINK_FRACTION = 0.7

# Projected demand, as a share of the link's speed. It adds the collectives' peak rate to the mean rate of storage
# traffic, so it runs higher than any measured mean.
FULL_LINK_DEMAND_FRACTION = 0.85

# Busy time, as a share of all the host's CPUs.
FULL_CPU_FRACTION = 0.85

# The share of TCP segments, packets or NFS calls that were dropped or retransmitted.
LOSSY_FRACTION = 0.01

# The share of the time in which flow control paused a link.
PAUSED_FRACTION = 0.01

# The rate of pause frames that counts as paused, for a driver that does not report their duration.
PAUSED_FRAMES_PER_SECOND = 100

# A link carries a kind of traffic if it has this share of the busiest link's rate of that kind...
CARRIER_FRACTION = 0.3

# ...and at least this rate, which sets it apart from background traffic.
CARRIER_BYTES_PER_SECOND = 50_000
