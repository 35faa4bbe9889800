// The types that all modules share. `make lint` generates "api-schema" from the server's OpenAPI document.

type Schemas = import("api-schema").components["schemas"];
type AllPaths = import("api-schema").paths;
type Paths = { [P in keyof AllPaths as P extends `/api/v1${infer Rest}` ? Rest : never]: AllPaths[P] };
type Method = "get" | "post" | "patch" | "delete";
type Operation<P extends keyof Paths, M extends Method> = NonNullable<Paths[P][M]>;
type OrNothing<T> = [NonNullable<T>] extends [never] ? unknown : NonNullable<T>;
type Arguments<P extends keyof Paths, M extends Method> =
  Operation<P, M> extends { parameters: { path?: infer InPath; query?: infer InQuery } }
    ? OrNothing<InPath> & OrNothing<InQuery>
    : never;
type RequestBody<P extends keyof Paths, M extends Method> =
  Operation<P, M> extends { requestBody?: { content: { "application/json": infer Body } } } ? Body : never;
type Answer<P extends keyof Paths, M extends Method> =
  Operation<P, M> extends { responses: { 200: { content: { "application/json": infer Body } } } } ? Body : never;

/** An answer that may still be on its way. While `isStale`, the data answers the request before this one. */
interface Remote<T> {
  data?: T;
  error?: import("./core/api.js").ApiError;
  isStale: boolean;
}

// biome-ignore lint/suspicious/noExplicitAny: These are attributes, properties and listeners of any element.
type Props = Record<string, any>;
interface Tag {
  name: string;
  props: Props;
  children: (Tag | string)[];
}
/** What a function returns to be shown. Whatever is false or missing shows nothing. */
type View = Tag | string | number | false | null | undefined | View[];

interface Page {
  title: string;
  view: View;
  /** Whether it shows something that is running, and so changes by itself. */
  isLive?: boolean;
}
