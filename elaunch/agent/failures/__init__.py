"""Why a worker failed, from what it left behind."""
