"""The five reports' own programs, run from checkouts outside this project. None of their code is kept here."""
