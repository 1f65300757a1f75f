"""What every API shares: a call, the job that it becomes, and the parts of a reply."""
