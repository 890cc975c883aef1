//! What the user names as the database.

/// Text, or the driver's own configuration.
#[derive(Clone)]
pub enum Source<C> {
    /// A URL, or whatever else the backend reads.
    Text(String),
    /// The driver's configuration.
    Driver(Box<C>),
}

/// Defines a backend's public `Target`, given its documentation and the driver's configuration type.
/// Its fields are the [`Source`] and the [`Options`](crate::net::Options) that were added to it.
#[doc(hidden)]
#[macro_export]
macro_rules! target_type {
    ($(#[$doc:meta])* $config:ty) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct Target {
            source: $crate::net::Source<$config>,
            added: $crate::net::Options,
        }

        impl Target {
            /// Sets one of the options that a URL can hold, in place of the URL's own.
            #[must_use]
            pub fn option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
                self.added.push(key, value);
                self
            }

            fn new(source: $crate::net::Source<$config>) -> Self {
                let added = $crate::net::Options::default();
                Self { source, added }
            }
        }

        impl From<String> for Target {
            fn from(text: String) -> Self {
                Self::new($crate::net::Source::Text(text))
            }
        }

        impl From<&str> for Target {
            fn from(text: &str) -> Self {
                text.to_owned().into()
            }
        }

        impl From<&String> for Target {
            fn from(text: &String) -> Self {
                text.clone().into()
            }
        }

        impl From<$config> for Target {
            fn from(config: $config) -> Self {
                Self::new($crate::net::Source::Driver(Box::new(config)))
            }
        }

        impl From<&$config> for Target {
            fn from(config: &$config) -> Self {
                config.clone().into()
            }
        }

        impl ::std::fmt::Debug for Target {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.debug_struct("Target").finish_non_exhaustive()
            }
        }
    };
}
