//! The options of connections and of the link.
