"""`rehearse`: puts the user's own trainer through a death, a wipe and a resume, and says whether it went on."""
