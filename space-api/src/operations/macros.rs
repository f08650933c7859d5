//! The macros that turn the rows of the table into types.

/// Makes a marker type in `$module` for each row, and one enum with a variant for each.
macro_rules! operations {
    (
        #[doc = $summary:literal]
        enum $group:ident in $module:ident, for $perform:ident {$(
            #[doc = $about:literal]
            $role:ident $method:ident $path:literal $name:ident($request:ty)
            $(as {$($field:ident)?})? -> $reply:ty, $completion:ident;
        )*}
    ) => {
        mod $module {$(
            #[doc = $about]
            #[derive(Debug)]
            pub struct $name;
        )*}

        #[doc = $summary]
        #[derive(Debug)]
        #[allow(clippy::large_enum_variant, reason = "a request is moved once or twice")]
        pub enum $group {$(
            #[doc = $about]
            $name(Call<op::$name>),
        )*}

        impl $group {
            const ROUTES: &[&Route] = &[$(<op::$name as Operation>::ROUTE),*];

            /// Its row of the table.
            pub fn route(&self) -> &'static Route {
                match self {$(
                    Self::$name(_) => <op::$name as Operation>::ROUTE,
                )*}
            }

            /// Its request, as a JSON object.
            pub fn fields(&self) -> Result<Value> {
                match self {$(
                    Self::$name(call) => encode(&call.request),
                )*}
            }
        }

        $(impl Operation for op::$name {
            type Request = $request;
            type Reply = $reply;

            const ROUTE: &Route = &Route {
                method: stringify!($method),
                path: concat!("/v1", $path),
                name: stringify!($name),
                about: $about,
                role: Role::$role,
                completion: Completion::$completion,
                request: <$request>::json_schema,
                reply: |generator| Self::ROUTE.wrapping.describe(generator.subschema_for::<$reply>()),
                wrapping: Wrapping::of(&[$(stringify!($($field)?))?]),
                perform: perform_json::<Self>,
                decode_reply: decode_reply::<Self>,
            };

            fn dispatch(
                service: std::sync::Arc<dyn Service>,
                caller: Caller,
                request: $request,
            ) -> Pending<Reply> {
                service.$perform(caller, $group::$name(Call { request }))
            }
        })*
    };
}

/// As `operations!`, for rows that end with a placement.
macro_rules! placed_operations {
    (
        #[doc = $summary:literal]
        enum $group:ident in $module:ident, for $perform:ident {$(
            #[doc = $about:literal]
            $role:ident $method:ident $path:literal $name:ident($request:ty)
            $(as {$($field:ident)?})? -> $reply:ty, $completion:ident, on $placement:ident;
        )*}
    ) => {
        operations! {
            #[doc = $summary]
            enum $group in $module, for $perform {$(
                #[doc = $about]
                $role $method $path $name($request) $(as {$($field)?})? -> $reply, $completion;
            )*}
        }

        impl $group {
            /// Where in a cluster it runs.
            pub fn placement(&self) -> Placement {
                match self {$(
                    Self::$name(_) => Placement::$placement,
                )*}
            }
        }
    };
}
