//! Files and folders: contained opening, metadata, renames, locks and watching.
