"""Pass/fail checks that motion follows the speech. Static, noisy and replayed motion fail them."""
