"""The working state, and handing a full context over to a fresh one."""
