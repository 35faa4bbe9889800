"""What the package needs of the operating system: durable files, locks, disks, memory and the garbage collector."""
