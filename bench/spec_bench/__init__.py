"""`nebulasd bench spec-bench`: the method of Spec-Bench's leaderboard (Xia et al., 2024)."""
