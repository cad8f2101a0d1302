"""The schedules of each kind of result, written once for both back ends."""
