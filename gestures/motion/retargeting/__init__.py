"""Retargets motion between humanoids, using VRM's bones and T-pose as the intermediate form."""
