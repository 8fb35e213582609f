// Streams, runs a beam search, keeps a thought apart, sets a deadline, cancels, and handles an error.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "tandem.example/client/tandemv1"
)

func main() {
	target := "127.0.0.1:50051"
	if len(os.Args) > 1 {
		target = os.Args[1]
	}
	// With gRPC 1.63 or later, prefer grpc.NewClient and insecure.NewCredentials.
	connection, err := grpc.Dial(target, grpc.WithInsecure(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(256<<20)))
	check(err)
	defer connection.Close()

	ctx := context.Background()
	if key := os.Getenv("TANDEM_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	client := pb.NewGenerationServiceClient(connection)
	stream(ctx, client)
	beamSearch(ctx, client)
	think(ctx, client)
	setDeadline(ctx, client)
	cancelEarly(ctx, client)
	handleError(ctx, client)
}

func request(config *pb.GenerationConfig) *pb.GenerateRequest {
	prompt := &pb.Prompt{Kind: &pb.Prompt_Text{Text: "The capital of France is"}}
	return &pb.GenerateRequest{Input: &pb.GenerateRequest_Prompt{Prompt: prompt}, Config: config}
}

// An empty list of end tokens keeps the model writing.
func longRequest() *pb.GenerateRequest {
	return request(&pb.GenerationConfig{MaxNewTokens: proto.Int32(200), EosTokenId: &pb.TokenIds{}})
}

func stream(ctx context.Context, client pb.GenerationServiceClient) {
	chunks, err := client.GenerateStream(ctx, request(&pb.GenerationConfig{MaxNewTokens: proto.Int32(12)}))
	check(err)
	var tokens []int32
	for {
		chunk, err := chunks.Recv()
		if err == io.EOF {
			break
		}
		check(err)
		for _, output := range chunk.Outputs {
			fmt.Print(output.Text)
			tokens = append(tokens, output.TokenIds...)
		}
	}
	fmt.Printf("\nstream: %s\n", list(tokens))
}

func beamSearch(ctx context.Context, client pb.GenerationServiceClient) {
	response, err := client.Generate(ctx, request(&pb.GenerationConfig{
		MaxNewTokens:       proto.Int32(12),
		NumBeams:           proto.Int32(4),
		NumReturnSequences: proto.Int32(2),
	}))
	check(err)
	for _, output := range response.Outputs {
		fmt.Printf("beam %d: %s\n", output.Index, list(output.TokenIds))
	}
}

// The prompt opens a thought, a budget closes it, and the constraint holds only what follows.
func think(ctx context.Context, client pb.GenerationServiceClient) {
	prompt := &pb.Prompt{Kind: &pb.Prompt_Text{Text: "Is 91 prime? <think>"}}
	response, err := client.Generate(ctx, &pb.GenerateRequest{
		Input: &pb.GenerateRequest_Prompt{Prompt: prompt},
		Config: &pb.GenerationConfig{
			MaxReasoningTokens: proto.Int32(8),
			Constraint:         &pb.Constraint{Kind: &pb.Constraint_Regex{Regex: "yes|no"}},
		},
		Output: &pb.OutputOptions{SeparateReasoning: true},
	})
	check(err)
	fmt.Println("reasoning:", response.Outputs[0].Reasoning)
	fmt.Printf("answer: %s, after %d tokens\n", response.Outputs[0].Text, response.Usage.ReasoningTokens)
}

func setDeadline(ctx context.Context, client pb.GenerationServiceClient) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
	defer cancel()
	_, err := client.Generate(ctx, longRequest())
	if status.Code(err) == codes.DeadlineExceeded {
		fmt.Println("deadline: exceeded")
		return
	}
	check(err)
}

func cancelEarly(ctx context.Context, client pb.GenerationServiceClient) {
	ctx, cancel := context.WithCancel(ctx)
	// This frees the server's work.
	defer cancel()
	chunks, err := client.GenerateStream(ctx, longRequest())
	check(err)
	_, err = chunks.Recv()
	check(err)
	fmt.Println("cancel: after the first chunk")
}

func handleError(ctx context.Context, client pb.GenerationServiceClient) {
	_, err := client.Generate(ctx, request(&pb.GenerationConfig{NumBeams: proto.Int32(-1)}))
	failure := status.Convert(err)
	if failure.Code() != codes.InvalidArgument {
		log.Fatalf("expected InvalidArgument, got %v", err)
	}
	fmt.Println("invalid:", failure.Message())
	for _, detail := range failure.Details() {
		if badRequest, ok := detail.(*errdetails.BadRequest); ok {
			fmt.Println("field:", badRequest.FieldViolations[0].Field)
		}
	}
}

func list(tokens []int32) string {
	return strings.ReplaceAll(fmt.Sprint(tokens), " ", ", ")
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
