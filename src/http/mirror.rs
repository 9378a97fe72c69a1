//! The headers that mirror a modern request.
