use std::pin::Pin;

use crate::Result;

type Run<T> = fn(T) -> Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// One test of a conformance suite, on a subject of type `T`.
#[derive(Debug)]
pub struct Case<T>(&'static str, Run<T>);

impl<T> Case<T> {
    #[doc(hidden)]
    pub const fn new(name: &'static str, run: Run<T>) -> Self {
        Self(name, run)
    }

    /// What it checks.
    pub fn name(&self) -> &'static str {
        self.0
    }

    /// Runs it. A subject that does not conform gives an error or a panic.
    pub async fn run(&self, subject: T) -> Result<()> {
        (self.1)(subject).await
    }
}

#[doc(hidden)]
#[macro_export]
macro_rules! cases {
    ($($case:path),* $(,)?) => {
        &[$($crate::Case::new(stringify!($case), |subject| Box::pin($case(subject)))),*]
    };
}
