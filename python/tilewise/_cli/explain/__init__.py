"""`tilewise explain`: what the planner would do with a call, and what that costs."""
