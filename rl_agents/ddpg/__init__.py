"""The agent learns by deep deterministic policy gradient (Lillicrap et al., 2015)."""
