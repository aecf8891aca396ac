"""What is known of this machine's devices: profiles, calibration and the doctor."""
