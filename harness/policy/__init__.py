"""The platform's rules, as pure functions of records. Nothing here touches a process, a file or the database."""
