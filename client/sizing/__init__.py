"""`capacity`: the rate that one server holds within a latency, and the servers that a fleet needs."""
