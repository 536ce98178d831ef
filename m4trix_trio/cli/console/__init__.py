"""`m4trix ui`, and the page that `inspect --html` writes.

- `server`: HTTP on the loopback address, and whom it refuses.
- `api`: what the page can ask for and do.
- `entries`: runs, events and effects as the page gets them. `search`, `totals` and `drawing` each serve one view.
- `page`: puts the files in `static` together. `export` writes that page with one session in it.
"""
