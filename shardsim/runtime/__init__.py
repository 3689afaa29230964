"""Running a program: one device executor, and the transports between its workers."""
