"""Why a live service gets no traffic: the steps of a request's way. They only report."""
