//! Has `cargo test` compile the Rust in the pages of `docs/`.

macro_rules! pages {
    ($($page:ident),*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            mod $page {}
        )*

        #[test]
        fn every_page_with_rust_is_listed() -> std::io::Result<()> {
            let mut found = Vec::new();
            for entry in std::fs::read_dir("../docs")? {
                let path = entry?.path();
                if std::fs::read_to_string(&path)?.contains("```rust") {
                    found.extend(path.file_stem().map(ToOwned::to_owned));
                }
            }
            found.sort();
            assert_eq!(found, [$(stringify!($page)),*]);
            Ok(())
        }
    };
}

pages!(agents, security, server, tutorial, workspaces);
