// Streams a response to stdout, using only the JDK.    java Stream.java [MODEL] [PROMPT]
// The JDK has no JSON library. In production, use one instead of `quoteJsonString` and `readStringField`.
import java.io.PrintStream;
import java.net.URI;
import java.net.http.*;
import java.util.regex.*;

public class Stream {
    public static void main(String[] args) throws Exception {
        var model = args.length > 0 ? args[0] : "demo/echo";
        var prompt = args.length > 1 ? args[1] : "Hello from Java.";
        var gateway = System.getenv().getOrDefault("STREAMWEIR_URL", "http://127.0.0.1:8000");
        var body = "{\"model\": %s, \"prompt\": %s}".formatted(quoteJsonString(model), quoteJsonString(prompt));
        var request = HttpRequest.newBuilder(URI.create(gateway + "/v1/stream"))
            // Over http://, Java would otherwise request an upgrade to HTTP/2.
            .version(HttpClient.Version.HTTP_1_1)
            .header("Authorization", "Bearer " + System.getenv().getOrDefault("STREAMWEIR_API_KEY", ""))
            .POST(HttpRequest.BodyPublishers.ofString(body))
            .build();
        var response = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofLines());

        var out = new PrintStream(System.out, true, "UTF-8");
        for (String line : (Iterable<String>) response.body()::iterator) {
            var type = response.statusCode() == 200 ? readStringField(line, "type") : "error";
            switch (type) {
                case "text_delta" -> out.print(readStringField(line, "delta"));
                case "error" -> throw new Exception(
                    readStringField(line, "code") + ": " + readStringField(line, "message"));
                case "done" -> { out.println(); return; }
            }
        }
        throw new Exception("The stream ended without a terminal event.");
    }

    static String quoteJsonString(String text) {
        return '"' + Pattern.compile("[\"\\\\\\p{Cc}]").matcher(text)
            .replaceAll(match -> "\\\\u%04x".formatted((int) match.group().charAt(0))) + '"';
    }

    // Returns the first string field called `name`, without terminal control characters.
    static String readStringField(String json, String name) {
        var value = Pattern.compile('"' + name + "\":\"((?:[^\"\\\\]++|\\\\.)*+)\"").matcher(json);
        if (!value.find()) return "";
        return Pattern.compile("\\\\(?:u(....)|.)").matcher(value.group(1))
            .replaceAll(escape -> Matcher.quoteReplacement(escape.group(1) == null
                ? escape.group().translateEscapes()
                : Character.toString(Integer.parseInt(escape.group(1), 16))))
            .replaceAll("[\\p{Cc}&&[^\n\t]]", "");
    }
}
