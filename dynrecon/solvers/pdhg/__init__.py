"""The primal-dual hybrid gradient method (PDHG), for images and velocities stored as arrays."""
