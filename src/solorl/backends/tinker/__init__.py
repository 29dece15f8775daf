"""Training through the Tinker API, and that API's wire format for `solorl serve`."""
