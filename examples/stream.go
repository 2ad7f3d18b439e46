// Streams a response to stdout, with the standard library.    go run stream.go [MODEL] [PROMPT]
package main

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"regexp"
	"strings"
)

// Strip control characters, so that model output cannot inject terminal escape sequences.
var controlCharacters = regexp.MustCompile(`[^\P{Cc}\n\t]`)

func main() {
	flag.Parse()
	body, _ := json.Marshal(map[string]string{
		"model":  cmp.Or(flag.Arg(0), "demo/echo"),
		"prompt": cmp.Or(flag.Arg(1), "Hello from Go."),
	})
	gateway := cmp.Or(os.Getenv("STREAMWEIR_URL"), "http://127.0.0.1:8000")
	request, err := http.NewRequest("POST", gateway+"/v1/stream", bytes.NewReader(body))
	exitOnError(err)
	request.Header.Set("Authorization", "Bearer "+os.Getenv("STREAMWEIR_API_KEY"))
	response, err := http.DefaultClient.Do(request)
	exitOnError(err)
	defer response.Body.Close()

	scanner := bufio.NewScanner(response.Body)
	scanner.Buffer(nil, 256<<20) // The terminal event has the full message on one line.
	for scanner.Scan() {
		// An HTTP error body is one line of JSON, with the same `error` field as the error event.
		data := strings.TrimPrefix(scanner.Text(), "data: ")
		if !strings.HasPrefix(data, "{") {
			continue
		}
		var event struct {
			Type, Delta string
			Error       *struct{ Code, Message string }
		}
		exitOnError(json.Unmarshal([]byte(data), &event))
		switch {
		case event.Type == "text_delta":
			fmt.Print(controlCharacters.ReplaceAllString(event.Delta, ""))
		case event.Error != nil:
			log.Fatalf("%s: %q", event.Error.Code, event.Error.Message)
		case event.Type == "done":
			fmt.Println()
			return
		}
	}
	log.Fatal("The stream ended without a terminal event.")
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
